"""Events, and their delivery by webhook and email."""

PUBLIC_MODULES = ("address_guard", "events", "mail", "routes", "webhook_sender", "webhooks")
