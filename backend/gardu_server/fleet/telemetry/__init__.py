"""What the GPUs report, and the advice that follows from it."""
