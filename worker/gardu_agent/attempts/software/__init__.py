"""Gives a job its Python, its packages and what its `setup` makes, before the meter starts."""
