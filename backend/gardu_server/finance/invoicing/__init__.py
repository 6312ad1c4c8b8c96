"""Tax, billing profiles, invoices, receipts, credit notes and statements."""
