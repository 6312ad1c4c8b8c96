"""The way into an attempt: links to the API, and the SSH server that runs inside the job."""
