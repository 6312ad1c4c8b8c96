from ipaddress import ip_network

import pytest
from pydantic import TypeAdapter, ValidationError

from gardu.spec.destination import Destination, Destinations


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("10.1.0.0/16", ip_network("10.1.0.0/16"), None),
        (" 10.1.2.3:9000 ", ip_network("10.1.2.3/32"), 9000),
        ("10.1.0.0/16:443", ip_network("10.1.0.0/16"), 443),
        ("FD12::/16", ip_network("fd12::/16"), None),
        ("[fd12::7]:9000", ip_network("fd12::7/128"), 9000),
        ("Mirror.Internal:443", "mirror.internal", 443),
        ("s3", "s3", None),
    ],
)
def test_a_destination_is_read_as_typed(text, host, port):
    assert Destination.parse(text) == (host, port)


def test_several_may_be_given_in_one_line():
    assert TypeAdapter(Destinations).validate_python("a:1, 127.0.0.1:2") == ["a:1", "127.0.0.1:2"]


@pytest.mark.parametrize(
    "text",
    [
        *("10.1.2.3/16", "10.1.2", "a:0", "a:65536", "https://a", "*.internal", "fe80::1%eth0"),
        *("a accept; flush ruleset", "localhost", "127.0.0.0/8:80", "[::1]:80"),
    ],
)
def test_what_is_unclear_or_would_open_the_node_is_refused(text):
    with pytest.raises(ValidationError, match=r"is not a range|all of a node's own services"):
        TypeAdapter(Destinations).validate_python([text])
