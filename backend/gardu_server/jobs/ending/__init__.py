"""Step 5: an attempt stops, and its job is refunded, tried again or ended."""
