"""Four pods that find out whether a cluster's network enforces NetworkPolicies.

A listener and a client are open to each other, which is the control. Another listener and another
client have policies like an attempt's, and neither must connect with the open one.
"""

from collections.abc import Mapping
from typing import Any

from gardu.messages import Message, sentences
from gardu_server.fleet.pool_networks import Verdict
from gardu_worker.providers import network_policy, pod_manifest, pod_status
from gardu_worker.providers.base import StartFailed
from gardu_worker.providers.pod_manifest import LABEL

_Json = dict[str, Any]

_SIDE_LABEL = "gardu/probe"
_PORT = 8470
_LISTENER = f"""
import signal, socket, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
is_dual = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if is_dual else socket.AF_INET
server = socket.create_server(("", {_PORT}), family=family, dualstack_ipv6=is_dual)
while True:
    server.accept()[0].close()
"""
# It must reach the first address and not the second. A new policy may take a moment to apply.
_CLIENT = f"""
import socket, sys, time
def connects(host, port, tries):
    for _ in range(tries):
        try:
            socket.create_connection((host, int(port)), 1).close()
            return True
        except OSError:
            time.sleep(1)
    return False
needed_host, needed_port, forbidden_host = sys.argv[1:]
is_reached = connects(needed_host, needed_port, 8)
time.sleep(2)
sys.exit(11 if connects(forbidden_host, {_PORT}, 3) else 0 if is_reached else 10)
"""
_UNREACHED, _LEAKED = 10, 11


def policies(spec: _Json, check_id: str) -> list[_Json]:
    def policy(side: str, ingress: list[_Json], egress: list[_Json]) -> _Json:
        pods = {"matchLabels": {LABEL: check_id, _SIDE_LABEL: side}}
        return network_policy.manifest(f"{check_id}-{side}", check_id, pods, ingress, egress)

    # The open side needs a policy too, since the namespace may deny everything by default.
    probes = [{"podSelector": {"matchLabels": {LABEL: check_id}}}]
    return [
        policy("open", [{"from": probes}], [{"to": probes}]),
        policy("closed", [], network_policy.needed_by_agent(spec)),
    ]


def due_pods(spec: _Json, check_id: str, statuses: Mapping[str, _Json]) -> list[_Json]:
    """Those that should exist by now. `statuses` is by name."""

    def pod(side: str, role: str, script: str, *arguments: object) -> _Json:
        command = ["python3", "-c", script, *map(str, arguments)]
        labels = {LABEL: check_id, _SIDE_LABEL: side}
        port = _PORT if role == "listener" else None
        return pod_manifest.probe(spec, f"{check_id}-{side}-{role}", labels, command, port)

    listeners = [pod(side, "listener", _LISTENER) for side in ("open", "closed")]
    opened, closed = (statuses.get(each["metadata"]["name"], {}) for each in listeners)
    if not (pod_status.is_ready(opened) and pod_status.is_ready(closed)):
        return listeners
    return [
        *listeners,
        pod("open", "client", _CLIENT, opened["podIP"], _PORT, closed["podIP"]),
        pod("closed", "client", _CLIENT, *network_policy.server_of(spec), opened["podIP"]),
    ]


def verdict(spec: _Json, check_id: str, statuses: Mapping[str, _Json]) -> Verdict | None:
    """None until both clients have ended. Raise `StartFailed` if the trial has proved nothing."""
    for status in statuses.values():
        has_result = pod_status.exit_code(status) in (0, _UNREACHED, _LEAKED)
        if not has_result and (problem := pod_status.problem(status)):
            raise StartFailed(problem)
    opened, closed = (
        pod_status.exit_code(statuses.get(f"{check_id}-{side}-client", {}))
        for side in ("open", "closed")
    )
    if opened is None or closed is None:
        return None
    if _LEAKED in (opened, closed):
        return Verdict(sentences(Message("fleet.policies_ignored"), Message("fleet.get_policies")))
    if opened == _UNREACHED:
        raise StartFailed(Message("fleet.probe_control_failed"))
    if closed == _UNREACHED:
        raise StartFailed(Message("fleet.probe_server_unreached", url=spec["server_url"]))
    return Verdict(None)
