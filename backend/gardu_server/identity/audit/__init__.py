"""The append-only record of changes to money, quota, role, key and price."""
