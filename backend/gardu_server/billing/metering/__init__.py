"""Turns running time into usage records and charges."""
