"""The node agent. It dials out to the server, and never sees the database or the broker."""
