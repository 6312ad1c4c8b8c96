"""A *site* is a service or a notebook, as HTTP reaches it. See docs/internals/sites.md."""
