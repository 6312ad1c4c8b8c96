"""Limits that an admin sets on an organisation."""
