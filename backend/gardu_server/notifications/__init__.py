"""Events, and their way out by webhook and email."""
