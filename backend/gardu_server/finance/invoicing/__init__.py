"""Billing profiles, invoices, receipts, credit notes and statements."""
