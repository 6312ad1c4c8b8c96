"""Events, and their delivery by webhook and email."""

PUBLIC_MODULES = ("events", "mail_queue", "mail_text", "routes", "webhook_sender", "webhooks")
