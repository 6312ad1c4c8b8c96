"""Arithmetic on a model's shape, with no torch and no server. See docs/customers/planner.md."""
