"""What keeps a restored or copied database from doing harm. docs/backup.md explains it."""
