"""What every route shares: problems, paging, bodies, idempotency, limits and languages."""

PUBLIC_MODULES = (
    "address_limit",
    "bearer",
    "bodies",
    "downloads",
    "idempotency",
    "language",
    "openapi",
    "problems",
    "rate_limit",
    "routing",
    "tracing",
)
