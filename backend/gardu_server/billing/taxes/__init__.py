"""Tax rates and their arithmetic. They are below finance, since the planner quotes with PPN."""
