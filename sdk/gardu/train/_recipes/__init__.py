"""The recipes, as they run inside a job. See docs/customers/training.md."""
