"""Events, and their delivery by webhook and email."""

PUBLIC_MODULES = ("events", "mail", "routes", "webhook_sender", "webhooks")
