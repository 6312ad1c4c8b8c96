"""The data as a whole: backups, keys, export and erasure. It alone works on every table."""
