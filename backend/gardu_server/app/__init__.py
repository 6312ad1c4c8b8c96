"""Assembles the routers and loops, and holds the server's commands."""

PUBLIC_MODULES = ("accounting", "cli", "server")
