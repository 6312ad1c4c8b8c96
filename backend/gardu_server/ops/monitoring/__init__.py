"""What Prometheus and a health check ask of a server process."""
