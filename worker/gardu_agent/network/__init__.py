"""Ports, traffic counters, and the tunnels into a replica or a notebook."""
