"""Exports, and the operator's figures."""
