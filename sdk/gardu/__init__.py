"""The Gardu client. The names here and in `gardu.models` and `gardu.train` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from gardu.errors import ApiError, GarduError, InputError, ServerUnreachable
from gardu.money import format_idr
from gardu.parsing import parse_idr

if TYPE_CHECKING:
    from gardu.client.customer import Client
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


_MODULE_OF = {
    "Client": "gardu.client.customer",
    "EndpointSpec": "gardu.spec.endpoint",
    "JobSpec": "gardu.spec.job",
    "load_endpoint": "gardu.spec.loading",
    "load_spec": "gardu.spec.loading",
}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a job importing gardu.train does not pay for the HTTP client.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gardu' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
