"""The processors, memory and disk of an attempt's pod. Kubernetes requests what it limits."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from lightkube.utils.quantity import parse_quantity

from gardu.messages import Message
from gardu_server.fleet.provisioning import UNSCHEDULABLE, ProviderRequest
from gardu_worker.providers.base import AGENT_MEMORY_MIB, StartFailed

_Json = dict[str, Any]

# By Kubernetes's name: the pool's key, and its unit.
_POOL_KEYS = {
    "cpu": ("cpus_per_gpu", ""),
    "memory": ("memory_gib_per_gpu", "Gi"),
    "ephemeral-storage": ("disk_gib_per_gpu", "Gi"),
}
_FOR_JOBS = Decimal("0.9")  # Of a machine. The rest is for the cluster's own pods.


def limits(cluster: _Json, request: ProviderRequest, machines: Sequence[_Json]) -> dict[str, str]:
    """`machines` are the cluster's nodes that match the pool's selector."""
    gpus, gpu_resource, job = request.gpus_per_node, cluster["gpu_resource"], request.job
    offers = [machine["status"].get("allocatable", {}) for machine in machines]
    offers = [offer for offer in offers if _amount(offer.get(gpu_resource))]
    asked = {}
    if job and job.millicpus:
        asked["cpu"] = f"{job.millicpus}m"
    if job and job.memory_mib:
        asked["memory"] = f"{job.memory_mib + AGENT_MEMORY_MIB}Mi"
    for name, amount in asked.items():
        if offers and all(_amount(amount) > _amount(offer.get(name)) for offer in offers):
            problem = Message("fleet.no_machine_has", resource=name, amount=amount)
            raise StartFailed(problem, UNSCHEDULABLE)

    found = {gpu_resource: str(gpus), **cluster["extra_resources"]}
    for name, (key, unit) in _POOL_KEYS.items():
        if name in asked:
            found[name] = asked[name]
        elif key in cluster:
            found[name] = f"{gpus * cluster[key]}{unit}"
        elif name not in found:
            if not offers:
                raise StartFailed(Message("fleet.no_machine_to_share", key=key, gpu=gpu_resource))
            per_gpu = min(_amount(o.get(name)) / _amount(o[gpu_resource]) for o in offers)
            share = per_gpu * gpus * _FOR_JOBS
            found[name] = f"{int(share * 1000)}m" if name == "cpu" else f"{int(share / 2**20)}Mi"
    return found


def _amount(quantity: str | None) -> Decimal:
    return parse_quantity(quantity) or Decimal(0)
