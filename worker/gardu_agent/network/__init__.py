"""A job's private network, ports, traffic counters, and the tunnel into a replica."""
