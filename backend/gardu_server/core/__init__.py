"""What every feature stands on: settings, transactions, wake-ups and the outbox."""

PUBLIC_MODULES = (
    *("platform", "settings", "tables", "paging", "errors", "translation", "ids", "vault"),
    *("bus", "loop", "leases", "outbox", "process", "metrics", "smtp"),
    *("dates", "months", "tax_ids"),
    *("recovery.journal", "recovery.timelines", "recovery.unconfirmed", "birth_times"),
)
