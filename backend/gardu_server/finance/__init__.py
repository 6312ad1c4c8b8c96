"""Top-ups, invoices, statements and reports."""

PUBLIC_MODULES = (
    "emails",
    "invoicing.documents",
    "invoicing.profiles",
    "invoicing.reconciliation",
    "invoicing.routes",
    "invoicing.sales",
    "invoicing.statements",
    "payments.checkout",
    "payments.routes",
    "payments.top_ups",
    "reports.coretax",
    "reports.monthly",
    "reports.routes",
)
