"""Pools, nodes and the GPUs that attempts have claimed."""
