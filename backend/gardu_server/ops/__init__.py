"""Metrics, backup, export and erasure."""
