"""What people ask for: the specs of jobs, endpoints and pools, and the files that hold them."""
