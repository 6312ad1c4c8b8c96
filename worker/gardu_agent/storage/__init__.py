"""The node's files: workspaces, the cache, code, outputs and what is still undelivered."""
