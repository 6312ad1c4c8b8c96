"""What a job may use of its node."""
