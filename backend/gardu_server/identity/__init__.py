"""Organisations, projects, members, roles and API keys."""
