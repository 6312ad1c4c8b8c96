"""The NetworkPolicy of an attempt's pods."""

import socket
from collections.abc import Iterable, Sequence
from ipaddress import ip_network
from typing import Any
from urllib.parse import urlsplit

from gardu.messages import Message
from gardu.protocol.agent import OutboundPolicy
from gardu.spec.destination import (
    MAIL_PORTS,
    NODE_LOCAL_RANGES,
    PRIVATE_RANGES,
    Destination,
    Network,
)
from gardu_worker.providers.base import ProviderError
from gardu_worker.providers.pod_manifest import LABEL

_Json = dict[str, Any]

_INTERNET = ip_network("0.0.0.0/0"), ip_network("2000::/3")
_ALL_PORTS = range(1, 2**16)


def build(
    spec: _Json, machine_id: str, outbound: OutboundPolicy, node_addresses: Iterable[str]
) -> _Json:
    own = {"matchLabels": {LABEL: machine_id}}
    egress = [{"to": [{"podSelector": own}]}, *needed_by_agent(spec)]
    if outbound.is_enabled:
        closed = [*NODE_LOCAL_RANGES, *map(ip_network, node_addresses)]
        egress += _outbound(outbound, closed)
    return manifest(machine_id, machine_id, own, [{"from": [{"podSelector": own}]}], egress)


def manifest(
    name: str, machine_id: str, pods: _Json, ingress: list[_Json], egress: list[_Json]
) -> _Json:
    rules = {"policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "labels": {LABEL: machine_id}},
        "spec": {"podSelector": pods, **rules},
    }


def needed_by_agent(spec: _Json) -> list[_Json]:
    """DNS and the server."""
    cluster, (host, port) = spec["kubernetes"], server_of(spec)
    name_servers = [_pods("kube-system", {"k8s-app": "kube-dns"})]
    name_servers += [_block(ip_network(address)) for address in cluster.get("dns_servers", ())]
    rules = [{"to": name_servers, "ports": _tcp_and_udp(53)}]
    if pods := cluster.get("server_pods"):
        # A policy sees the pod behind a Service, and not the Service's address or port.
        peer = _pods(pods["namespace"], pods["labels"])
        return [*rules, {"to": [peer], "ports": [{"protocol": "TCP", "port": pods["port"]}]}]
    blocks = [_block(address) for address in _resolve(host)]
    return [*rules, {"to": blocks, "ports": [{"protocol": "TCP", "port": port}]}]


def server_of(spec: _Json) -> tuple[str, int]:
    url = urlsplit(spec["server_url"])
    return str(url.hostname), url.port or (443 if url.scheme == "https" else 80)


def _outbound(policy: OutboundPolicy, closed: Sequence[Network]) -> list[_Json]:
    """As on a node, only an entry for one address opens a node, a metadata service or mail."""
    usual_ports = [] if policy.allows_mail else _all_but_mail()
    internet = [_block(network, [*closed, *PRIVATE_RANGES]) for network in _INTERNET]
    rules = [{"to": internet, "ports": usual_ports}]
    for host, port in map(Destination.parse, policy.allowed):
        for network in _resolve(host) if isinstance(host, str) else [host]:
            ports = _tcp_and_udp(port) if port else []
            if network.num_addresses == 1:
                rules.append({"to": [_block(network)], "ports": ports})
                continue
            is_closed_port = port in MAIL_PORTS and not policy.allows_mail
            if not (is_closed_port or any(_is_within(network, other) for other in closed)):
                rules.append({"to": [_block(network, closed)], "ports": ports or usual_ports})
    return rules


def _block(network: Network, closed: Iterable[Network] = ()) -> _Json:
    # Kubernetes refuses an exception that is not inside the block.
    inside = sorted({str(other) for other in closed if _is_within(other, network)})
    return {"ipBlock": {"cidr": str(network), "except": inside}}


def _is_within(inner: Network, outer: Network) -> bool:
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


def _pods(namespace: str, labels: dict[str, str]) -> _Json:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": labels},
    }


def _tcp_and_udp(port: int) -> list[_Json]:
    return [{"protocol": protocol, "port": port} for protocol in ("TCP", "UDP")]


def _all_but_mail() -> list[_Json]:
    """A policy can only allow, so it lists the ranges between the mail ports."""
    closed = sorted(MAIL_PORTS)
    firsts = [_ALL_PORTS[0], *(port + 1 for port in closed)]
    lasts = [*(port - 1 for port in closed), _ALL_PORTS[-1]]
    ranges = zip(firsts, lasts, strict=True)
    tcp = [{"protocol": "TCP", "port": first, "endPort": last} for first, last in ranges]
    return [*tcp, {"protocol": "UDP"}]


def _resolve(host: str) -> list[Network]:
    """A policy knows no host names."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        problem = Message("fleet.host_not_resolved", host=host, cause=error.strerror)
        raise ProviderError(problem) from None
    return [ip_network(address) for address in sorted({str(entry[4][0]) for entry in found})]
