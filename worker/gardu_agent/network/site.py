"""What the node knows of the network around it."""

import configparser
import os
import re
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface, ip_network
from urllib.parse import urlsplit

import psutil
import structlog

from gardu.errors import InputError
from gardu.spec.destination import Destination, Network
from gardu_agent.network.firewall import Allowed

log = structlog.get_logger()

_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf")  # Those that a job sees.
_PIP_OPTIONS = ("index-url", "extra-index-url", "find-links", "proxy")
_URL_VARIABLE = re.compile(r"PIP_((EXTRA_)?INDEX_URL|FIND_LINKS)|HF_ENDPOINT")
_PROXY_VARIABLE = re.compile(r"(?i)(https?|all|pip)_proxy")
_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_LOOKUPS_AT_ONCE = 16

_last_resolved: dict[str, list[Network]] = {}


def interfaces() -> list[IPv4Interface | IPv6Interface]:
    """Each of the node's addresses, with the network that it is on."""
    found = []
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                prefix = int(ip_address(entry.netmask)).bit_count()
                found.append(ip_interface(f"{entry.address.partition('%')[0]}/{prefix}"))
    return found


def has_ipv6() -> bool:
    return any(i.version == 6 and not (i.is_loopback or i.is_link_local) for i in interfaces())


def configured_destinations() -> list[Destination]:
    """The package indexes, model hub and proxies that the agent hands to jobs."""
    urls = []
    for name, value in [*os.environ.items(), *_pip_settings()]:
        if _URL_VARIABLE.fullmatch(name):
            urls += value.split()
        elif _PROXY_VARIABLE.fullmatch(name) and value:
            urls.append(value if "://" in value else f"http://{value}")
    found = []
    for url in urls:
        with suppress(ValueError, InputError):  # The program that uses it says what is wrong.
            parts = urlsplit(url)
            if parts.hostname and parts.scheme in _DEFAULT_PORTS:
                port = parts.port or _DEFAULT_PORTS[parts.scheme]
                found.append(Destination.parse(f"[{parts.hostname}]:{port}"))
    return found


def _pip_settings() -> list[tuple[str, str]]:
    """Named as their variables are."""
    settings = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        settings.read(_PIP_FILES)
    found = []
    for section in settings.sections():
        for option, value in settings.items(section):
            if option.replace("_", "-") in _PIP_OPTIONS:
                found.append((f"PIP_{option.replace('-', '_').upper()}", value))
    return found


def resolve(destinations: Collection[Destination]) -> list[Allowed]:
    names = {host for host, _ in destinations if isinstance(host, str)}
    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:  # Each may take many seconds to fail.
        by_name = dict(zip(names, pool.map(_addresses_of, names), strict=True))
    found: list[Allowed] = []
    for host, port in destinations:
        networks = by_name[host] if isinstance(host, str) else [host]
        found += [(network, port) for network in networks]
    return found


def _addresses_of(name: str) -> list[Network]:
    """While the name server is away, running jobs keep the addresses that it last gave."""
    try:
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError as error:
        log.warning("an allowed host has no address", host=name, error=str(error))
    else:
        found = {str(answer[4][0]).partition("%")[0] for answer in answers}
        _last_resolved[name] = [ip_network(address) for address in sorted(found)]
    return _last_resolved.get(name, [])
