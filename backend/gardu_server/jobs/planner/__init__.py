"""The planner, with this platform's GPUs and prices. The arithmetic is in `gardu.planner`."""
