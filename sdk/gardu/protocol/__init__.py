"""What agents and the server say to each other."""
