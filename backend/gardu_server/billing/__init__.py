"""The ledger, wallets, prices, taxes, meters, quotas and budgets."""

PUBLIC_MODULES = (
    "account_status",
    "budgets",
    "chart",
    "cpu_prices",
    "credits",
    "ledger",
    "metering.meters",
    "metering.refunds",
    "metering.rules",
    "metering.spending",
    "metering.summaries",
    "metering.usage",
    "prices",
    "quota_requests",
    "quotas",
    "reconciliation",
    "routes",
    "tax",
    "tax_rates",
    "wallets",
)
