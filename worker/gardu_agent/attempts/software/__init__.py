"""Installs and checks a job's Python packages before the meter starts."""
