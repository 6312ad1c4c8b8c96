"""Volumes, the checkpoints of nodes that share no mount, and the bill for storage."""
