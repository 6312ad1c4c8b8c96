"""The `gardu` command."""
