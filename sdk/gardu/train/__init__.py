"""Code that runs inside a job. This is the only part of Gardu that imports torch."""
