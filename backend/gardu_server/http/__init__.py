"""What every route shares: problems, paging, bodies, idempotency, limits and languages."""

PUBLIC_MODULES = (
    "bearer",
    "bodies",
    "downloads",
    "language",
    "limits",
    "problems",
    "routing",
    "tracing",
)
