"""What a policy means, by the rules in Kubernetes's API reference."""

from ipaddress import ip_address, ip_network

import pytest

from gardu.protocol.agent import OutboundPolicy
from gardu_worker.providers import network_policy

SPEC = {"server_url": "https://10.0.0.9:8470", "kubernetes": {"dns_servers": ["169.254.20.10"]}}
PUBLIC_NODE = "203.0.113.5"
ALLOWED = ["10.1.0.0/16", "[fd12::7]:9000", "192.168.0.25:25", "169.254.0.0/16", "10.2.0.0/16:25"]
ALLOWED.append("100.64.0.0/10")


def lets_out(policy, address, port, protocol="TCP"):
    def is_in(block):
        inside = [ip_address(address) in ip_network(n) for n in (block["cidr"], *block["except"])]
        return inside[0] and not any(inside[1:])

    def covers(entry):
        first = entry.get("port")
        has_port = first is None or first <= port <= entry.get("endPort", first)
        return entry["protocol"] == protocol and has_port

    return any(
        (not rule["to"] or any(is_in(peer["ipBlock"]) for peer in rule["to"] if "ipBlock" in peer))
        and (not rule.get("ports") or any(map(covers, rule["ports"])))
        for rule in policy["spec"]["egress"]
    )


def build(spec=SPEC, **outbound):
    return network_policy.build(spec, "m", OutboundPolicy(**outbound), [PUBLIC_NODE, "10.1.0.4"])


@pytest.mark.parametrize(
    ("address", "port", "when_on", "when_off"),
    [
        ("10.0.0.9", 8470, True, True),
        ("169.254.20.10", 53, True, True),
        ("10.0.0.9", 5432, False, False),
        *((address, 443, True, False) for address in ("198.51.100.1", "2001:db8::1")),
        *(("198.51.100.1", port, True, False) for port in (1, 24, 26, 586, 588, 65535)),
        *(("198.51.100.1", port, False, False) for port in (25, 465, 587)),
        *((a, 80, False, False) for a in ("172.16.0.1", "192.168.0.1", "169.254.169.254")),
        *((a, 80, False, False) for a in ("fd00:ec2::254", "fe80::1", "2002:a00:1::", "64:ff9b::")),
        *((a, 22, False, False) for a in (PUBLIC_NODE, "10.1.0.4", "100.100.100.200")),
        ("10.1.2.3", 22, True, False),
        ("10.1.2.3", 25, False, False),
        ("10.2.0.1", 25, False, False),
        ("192.168.0.25", 25, True, False),
        ("fd12::7", 9000, True, False),
        ("fd12::7", 9001, False, False),
    ],
)
def test_what_a_pod_may_reach(address, port, when_on, when_off):
    policies = [build(allowed=ALLOWED, is_enabled=is_enabled) for is_enabled in (True, False)]
    assert [lets_out(policy, address, port) for policy in policies] == [when_on, when_off]


def test_mail_can_be_allowed_and_udp_goes_out():
    assert lets_out(build(allows_mail=True), "198.51.100.1", 25)
    assert lets_out(build(), "198.51.100.1", 443, "UDP")


def test_only_its_own_pods_come_in_and_a_server_in_the_cluster_is_named_by_its_pods():
    pods = {"namespace": "platform", "labels": {"app": "api"}, "port": 8470}
    spec = {"server_url": "http://api.platform.svc", "kubernetes": {"server_pods": pods}}
    policy = build(spec, is_enabled=False)["spec"]
    own = [{"podSelector": {"matchLabels": {"gardu/machine": "m"}}}]
    assert (policy["ingress"], policy["egress"][0]) == ([{"from": own}], {"to": own})
    [server] = policy["egress"][-1]["to"]
    assert server["podSelector"] == {"matchLabels": {"app": "api"}}
