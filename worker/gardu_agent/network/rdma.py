"""Whether RDMA works inside a private network, and in which InfiniBand partition."""

import os
from pathlib import Path

from gardu.messages import Message
from gardu.protocol.agent import MissingProtection, Protection
from gardu_agent.errors import NodeError
from gardu_agent.hardware import infiniband, nccl

_SYS = Path("/sys")


def needs_the_hosts_network(sys_root: Path = _SYS) -> MissingProtection | None:
    """InfiniBand's verbs use no network interface, so they work in any namespace.

    A RoCE address belongs to an interface, and a process sees only those of its own namespace.
    NVIDIA's answers, a macvlan or a virtual function for each container, would put the job on the
    operator's network, beyond its outbound rules.
    """
    fabric = nccl.fastest_kind(infiniband.ports(sys_root))
    if not fabric or is_given_up():
        return None
    if fabric[0].is_ethernet:
        reason = Message("agent.roce_needs_host", ports=[port.name for port in fabric])
        fix = Message("agent.give_up_roce")
    elif not infiniband.is_shared_between_namespaces(sys_root):
        reason, fix = Message("agent.rdma_is_exclusive"), Message("agent.share_rdma")
    else:
        return None
    return MissingProtection(protection=Protection.GANG_NETWORK, reason=reason, fix=fix)


def is_given_up() -> bool:
    return os.environ.get("NCCL_IB_DISABLE") == "1"


def partition_variables(pkey: int | None, sys_root: Path = _SYS) -> dict[str, str]:
    """Raise `NodeError` rather than run the job in the default partition, with everyone else."""
    fabric = nccl.fastest_kind(infiniband.ports(sys_root)) if pkey else []
    if not (pkey and fabric) or fabric[0].is_ethernet or is_given_up():
        return {}
    # NCCL takes a place in the ports' tables, and one for all of them. UCX takes the key itself.
    indexes = {infiniband.pkey_index(port, pkey, sys_root) for port in fabric}
    if None in indexes or len(indexes) > 1:
        ports = [port.name for port in fabric]
        raise NodeError(Message("agent.not_in_partition", pkey=f"{pkey:#06x}", ports=ports))
    return {"NCCL_IB_PKEY": str(indexes.pop()), "UCX_IB_PKEY": f"{pkey:#06x}"}
