"""Finds out, by trying each, which protections this node cannot give a job."""

import os
import secrets
from contextlib import closing
from pathlib import Path

from gardu.messages import Message
from gardu.protocol.agent import GangNetwork, MissingProtection, OutboundPolicy, Peer, Protection
from gardu_agent.limits import scratch
from gardu_agent.network import rdma
from gardu_agent.network.private import PrivateNetwork
from gardu_agent.runtimes.base import NetworkMode, Runtime, Unusable
from gardu_agent.runtimes.isolation import IsolatingRuntime, created_probe
from gardu_agent.runtimes.limits_probe import enable_limits
from gardu_agent.runtimes.pod import PodRuntime


def find_missing(runtime: Runtime, data_dir: Path) -> list[MissingProtection]:
    if isinstance(runtime, PodRuntime):
        return runtime.missing_protections()
    if not isinstance(runtime, IsolatingRuntime):
        reason, fix = Message("agent.process_isolates_nothing"), Message("agent.use_isolation")
        return [MissingProtection(protection=one, reason=reason, fix=fix) for one in Protection]
    return [*_missing_networks(runtime), *enable_limits(runtime), *scratch.find_missing(data_dir)]


def _missing_networks(runtime: IsolatingRuntime) -> list[MissingProtection]:
    def missing(protection: Protection, reason: Message, fix: Message) -> MissingProtection:
        return MissingProtection(protection=protection, reason=reason, fix=fix)

    both = Protection.NETWORK, Protection.GANG_NETWORK
    if runtime.name == "container" and os.environ.get("GARDU_CONTAINER_NETWORK"):
        reason, fix = Message("agent.own_container_network"), Message("agent.unset_network")
        return [missing(protection, reason, fix) for protection in both]
    loopback = Peer(address="127.0.0.1")
    gang_problem: Message | None = Message("agent.vxlan_needs_root")
    gang_fix = Message("agent.run_as_root")
    if os.geteuid() == 0:
        gang = GangNetwork(key=secrets.token_hex(), peers=[loopback, loopback])
        gang_problem, gang_fix = _network_problem(runtime, gang), Message("agent.get_vxlan")
    if gang_problem is None:  # A gang's network has all the parts of one node's.
        return list(filter(None, [rdma.needs_the_hosts_network()]))
    if problem := _network_problem(runtime, None):
        return [missing(protection, problem, Message("agent.get_network")) for protection in both]
    return [missing(Protection.GANG_NETWORK, gang_problem, gang_fix)]


def _network_problem(runtime: IsolatingRuntime, gang: GangNetwork | None) -> Message | None:
    try:
        with (
            created_probe(runtime, NetworkMode.PRIVATE) as (pid, spec),
            closing(PrivateNetwork(pid, 0, gang, spec.start_fifo)) as network,
        ):
            network.connect(OutboundPolicy(max_mbit_per_s=1000))
    except Unusable as error:
        return error.reason
    except OSError as error:
        return Message("agent.network_failed", cause=error.strerror or str(error))
    return None
