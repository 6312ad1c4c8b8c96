"""Endpoints: their replicas, scaling, figures and tokens."""
