"""`gardu admin simulate`: replays a trace through the scheduler."""
