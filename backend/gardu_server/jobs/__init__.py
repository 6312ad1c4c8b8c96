"""Jobs, their attempts, events and logs."""
