"""Backups, restores, and the journal that keeps a restore from undoing a revocation."""
