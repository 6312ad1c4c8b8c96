"""The API of top-ups, documents and reports."""

from gardu_server.finance.routes import invoicing, payments, reports

ROUTERS = (
    payments.router,
    invoicing.router,
    reports.router,
    payments.public,
    payments.admin,
    invoicing.admin,
    reports.admin,
)
