"""Top-ups, by bank transfer or through a payment gateway."""
