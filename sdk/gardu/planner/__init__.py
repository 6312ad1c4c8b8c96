"""Arithmetic on a model's shape, with no torch and no server. See docs/internals/planner.md."""
