"""Providers differ only in how an agent is started. One file a provider."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gardu_worker.providers.local import LocalProvider


class Provider(Protocol):
    """Both methods are idempotent, since a task may be delivered twice or die halfway."""

    def create(self, name: str, details: Mapping[str, Any], join_token: str) -> None:
        """Make sure that the machine exists and runs an agent, which joins under this name."""

    def destroy(self, name: str) -> None:
        """Make sure that the machine is gone."""


# Each is built from its pool's `config`.
PROVIDERS: dict[str, Callable[..., Provider]] = {"local": LocalProvider}
