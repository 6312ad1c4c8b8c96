"""GPUs and whole machines that an organisation has booked for a window."""
