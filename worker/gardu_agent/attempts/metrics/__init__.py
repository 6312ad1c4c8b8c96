"""The numbers that a job reports, from its progress lines and its TensorBoard event files."""
