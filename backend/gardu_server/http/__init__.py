"""What every route shares: problems, paging, bodies, idempotency, limits and languages."""

PUBLIC_MODULES = (
    *("routing", "bearer", "bodies", "downloads", "idempotency"),  # For routes.
    *("address_limit", "rate_limit", "language", "tracing", "problems", "openapi"),  # For the app.
)
