"""What an organisation's jobs download and compile, kept for its next job."""
