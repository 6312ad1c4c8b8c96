"""Step 2: decides which waiting job gets which GPUs."""
