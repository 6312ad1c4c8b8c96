"""Watches the node and its attempts: GPU faults, a full disk, low memory and hangs."""
