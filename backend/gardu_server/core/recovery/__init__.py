"""Keeps a restored or copied database from doing harm. `ops.backup` acts on these records."""
