"""Keeps webhooks and transfers away from the operator's own networks."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Resolver = Callable[[str], Sequence[str]]

# Older Pythons take the first for public. The second is Azure's host, which has a public number.
_ALSO_PRIVATE = [ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")]
_NAT64, _PUBLIC_IPV6 = IPv6Network("64:ff9b::/96"), IPv6Network("2000::/3")


class PrivateAddress(ValueError):
    """The host has an address that is not public, and that the operator has not allowed."""


def resolve(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def addresses_of(host: str, allowed: Sequence[Network], resolver: Resolver) -> list[Address]:
    """Connect to these and never to the name, whose next answer might differ."""
    literal = _literal(host)
    found = [literal] if literal else [ip_address(text) for text in dict.fromkeys(resolver(host))]
    if not all(_is_allowed(address, allowed) for address in found):
        raise PrivateAddress
    return found


def check_without_lookup(host: str, allowed: Sequence[Network]) -> None:
    is_local = f".{host.rstrip('.')}".endswith(".localhost")
    addresses_of(host, allowed, lambda _: ["127.0.0.1"] if is_local else [])


def _literal(host: str) -> Address | None:
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):  # Such as 127.1 or 0x7f000001.
        return IPv4Address(socket.inet_aton(host))
    return None


def unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, if it does."""
    if isinstance(address, IPv4Address):
        return address
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    return address.ipv4_mapped or address.sixtofour or translated or address


def _is_allowed(address: Address, allowed: Sequence[Network]) -> bool:
    address = unwrapped(address)
    if any(address in network for network in allowed):
        return True
    if isinstance(address, IPv6Address) and (address not in _PUBLIC_IPV6 or address.teredo):
        return False
    is_special = address.is_multicast or any(address in network for network in _ALSO_PRIVATE)
    return address.is_global and not is_special
