"""The control plane. It has no public Python API: use the REST API or the client."""
