"""The few variables that NCCL, and AMD's RCCL, cannot work out for themselves.

Paths between GPUs, GPUDirect and the RoCE GID are left alone: NCCL detects them from the same
sources, and a forced value outlives the release that it suited.
"""

from gardu_agent.hardware.infiniband import Port


def variables(
    ports: list[Port], interface: str | None, links: list[list[str]] | None, nodes: int
) -> dict[str, str]:
    """`interface` has the address that peers reach; `links` is the matrix of the job's GPUs."""
    found = {}
    # NCCL favours any interface named ib*, whether or not its peers can reach it. Without the
    # `=` a name is a prefix: eth1 would take in eth10, and mlx5_1 would take in mlx5_10.
    if nodes == 1:
        found["NCCL_SOCKET_IFNAME"] = "=lo"
    elif interface:
        found["NCCL_SOCKET_IFNAME"] = f"={interface}"
    # Within a node NCCL uses adapters only to go round a slow PCIe path between two GPUs.
    needs_adapters = nodes > 1 or not _is_all_nvlink(links)
    if needs_adapters and (fabric := fastest_kind(ports)):
        found["NCCL_IB_HCA"] = "=" + ",".join(port.name for port in fabric)
    else:
        found["NCCL_IB_DISABLE"] = "1"
    return found


def _is_all_nvlink(links: list[list[str]] | None) -> bool:
    return links is not None and all(link in ("X", "NVLINK") for row in links for link in row)


def fastest_kind(ports: list[Port]) -> list[Port]:
    """NCCL takes every active port, storage's too, and cannot connect InfiniBand to RoCE."""

    def kind(port: Port) -> tuple[float, bool]:
        return port.rate_gbit, not port.is_ethernet

    active = [port for port in ports if port.is_active]
    fastest = max(map(kind, active), default=None)
    return [port for port in active if kind(port) == fastest]
