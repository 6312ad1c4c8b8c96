"""Top-ups, invoices, statements and reports."""

PUBLIC_MODULES = (
    "emails",
    "invoicing.documents",
    "invoicing.profiles",
    "invoicing.sales",
    "invoicing.statements",
    "payments.checkout",
    "payments.top_ups",
    "reconciliation",
    "reports.coretax",
    "reports.monthly",
    "routes",
)
