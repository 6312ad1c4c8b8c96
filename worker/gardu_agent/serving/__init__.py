"""Carries requests from the gateways to a replica on this node."""
