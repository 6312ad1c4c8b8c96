"""Jobs side by side: what differs between them, their metrics, and which is best."""
