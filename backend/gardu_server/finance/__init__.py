"""Top-ups, invoices, tax and reports."""
