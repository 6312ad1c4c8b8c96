"""Volumes, against a plain folder and rclone. Each section's docstring has its method."""
