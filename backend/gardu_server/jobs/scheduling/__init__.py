"""Decides which waiting job gets which GPUs."""
