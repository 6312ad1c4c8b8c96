"""The dashboard. Pages read through the services, and forms write through the API itself."""

PUBLIC_MODULES = ("site",)
