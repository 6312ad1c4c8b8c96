"""Providers differ only in how an agent is started. One file a provider."""

from importlib import import_module
from typing import cast

from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_worker.providers.base import Provider


def build(config: ProviderConfig, settings: Settings) -> Provider:
    # On first use, since a cloud's library is large and most operators need one at most.
    module = import_module(f"{__name__}.{config.provider}")
    provider_class = getattr(module, f"{config.provider.capitalize()}Provider")
    return cast(Provider, provider_class(config, settings))
