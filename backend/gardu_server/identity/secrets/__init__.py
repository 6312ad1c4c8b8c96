"""Values that an organisation stores once and names in its jobs."""
