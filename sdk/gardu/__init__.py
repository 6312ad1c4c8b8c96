"""The Gardu client. The names here and in `gardu.models` and `gardu.train` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gardu.client.customer import Client
    from gardu.errors import ApiError, GarduError, InputError, ServerUnreachable
    from gardu.money import format_idr, parse_idr
    from gardu.spec.endpoint import EndpointSpec
    from gardu.spec.job import JobSpec
    from gardu.spec.loading import load_endpoint, load_spec

__all__ = [
    "ApiError",
    "Client",
    "EndpointSpec",
    "GarduError",
    "InputError",
    "JobSpec",
    "ServerUnreachable",
    "format_idr",
    "load_endpoint",
    "load_spec",
    "parse_idr",
]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a job importing gardu.train does not pay for the HTTP client.
    if name in __all__:
        for module in (
            "errors",
            "money",
            "spec.job",
            "spec.loading",
            "spec.endpoint",
            "client.customer",
        ):
            if found := getattr(import_module(f"gardu.{module}"), name, None):
                return found
    raise AttributeError(f"module 'gardu' has no attribute {name!r}")
