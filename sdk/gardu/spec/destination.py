"""A place outside a job's network: a range, an address or a host name, with or without a port."""

import ipaddress
import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.fields import Note, comma_separated

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

MAIL_PORTS = (25, 465, 587, 2525)
# The machine itself, its link, and clouds' metadata services, Azure's public one among them.
NODE_LOCAL_RANGES: list[Network] = [
    ipaddress.ip_network(text)
    for text in (
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
        *("100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24"),
        *("::/80", "fd00:ec2::/32", "fe80::/10", "ff00::/8"),
    )
]
# Of IPv6, only 2000::/3 is public. Within it, Teredo and 6to4 lead to any IPv4 address.
PRIVATE_RANGES: list[Network] = [
    ipaddress.ip_network(text)
    for text in (
        *("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15"),
        *("::/3", "4000::/2", "8000::/1", "2001::/32", "2002::/16"),
    )
]

# With a port, an IPv6 address goes in brackets, as in a URL.
_WITH_PORT = re.compile(r"(?:\[(?P<bracketed>[^]]+)\]|(?P<plain>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_HOST_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}\.?")


class Destination(NamedTuple):
    host: Network | str
    port: int | None = None  # None for all of them.

    @classmethod
    def parse(cls, text: str) -> "Destination":
        """Such as `10.1.0.0/16`, `mirror.internal:443` or `[fd12::7]:9000`."""
        host, port = text.strip().lower(), None
        if found := _WITH_PORT.fullmatch(host):
            host = found["bracketed"] or found["plain"]
            port = int(found["port"]) if found["port"] else None
        if port is None or 0 < port < 2**16:
            if _HOST_NAME.fullmatch(host):
                return cls(host, port)
            try:
                if "%" not in host:
                    return cls(ipaddress.ip_network(host), port)
            except ValueError:
                pass
        raise InputError(Message("spec.not_a_destination", text=text))


def _checked(text: str) -> str:
    host, port = Destination.parse(text)
    is_loopback = host == "localhost" or (not isinstance(host, str) and host.is_loopback)
    if is_loopback and not (port and str(host) in ("localhost", "127.0.0.1/32")):
        raise InputError(Message("spec.loopback_needs_port", text=text))
    return text


Destinations = Annotated[
    list[Annotated[Note, AfterValidator(_checked)]],
    Field(max_length=256),
    BeforeValidator(comma_separated),
]
