"""Alembic migrations for both databases. `gardu_server.schema` runs them."""
