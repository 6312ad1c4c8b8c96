"""Finds out why a job failed or hangs."""
