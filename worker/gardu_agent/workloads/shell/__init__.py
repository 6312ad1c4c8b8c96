"""Turns a customer's command into what a runtime starts. See docs/customers/own-scripts.md."""
