"""The way into a running job: its owner's connection to a notebook."""

PUBLIC_MODULES = ("routes",)
