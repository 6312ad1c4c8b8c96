"""Creates, changes and deletes pools, and keeps their nodes in step with their specs."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.pool import PoolSpec
from gardu_server.core import bus, vault
from gardu_server.core.errors import Conflict, Invalid, NotFound
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import unconfirmed
from gardu_server.core.translation import translate
from gardu_server.fleet import allocations, node_admin, nodes, pool_networks
from gardu_server.fleet.models import Allocation, Installation, Node, Pool
from gardu_server.fleet.nodes import AllocationState, NodeState
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

LOCAL = nodes.LOCAL_POOL
MANUAL = "manual"
_BOOT_SECONDS = {"slurm": 86400}  # Slurm's own queue is part of the wait.
_RUNTIMES = {"kubernetes": "pod", "slurm": "sandbox"}
# With one of these changed, machines that exist would be misdescribed, or never found again.
_FIXED = ("gpu_type", "gpus_per_node", "region")
_FIXED_IN_BLOCK = ("folder", "aws_region", "endpoint_url", "url", "namespace", "program", "login")
# With one of these changed, the stored credentials would be sent somewhere new.
_TRUSTED_IN_BLOCK = ("url", "ca_certificate", "endpoint_url", "program", "env")


class NodeSpec(NamedTuple):
    name: str
    gpu_type: str
    gpus: int
    details: dict[str, Any]  # Only the pool's provider reads these.


@dataclass(frozen=True)
class ProviderConfig:
    """What a provider is built from."""

    provider: str
    spec: dict[str, Any]
    credentials: Mapping[str, str] = field(repr=False)


def apply(tx: Tx, caller: Caller, spec: PoolSpec) -> answers.Pool:
    """Make the pool, or change it."""
    caller.require_admin()
    if spec.name == LOCAL:
        raise Invalid("name", Message("fleet.pool_name_reserved", name=LOCAL))
    stored = spec.model_dump(exclude={"credentials"}, exclude_none=True)
    stored["region"] = spec.region or tx.settings.region
    pool, members = _lock_or_create(tx, spec.name, spec.provider)
    _refuse_unsafe_change(pool, members, stored)
    _set_credentials(tx, pool, spec, stored)
    has_moved = pool.spec.get("fabric") != spec.fabric
    makes_others = any(pool.spec.get(key) != stored.get(key) for key in (spec.provider, "runtime"))
    earlier_spec = pool.spec
    pool.spec, pool.image, pool.min_nodes = stored, spec.image, spec.min_nodes
    pool.idle_seconds, pool.allowed_destinations = spec.idle_timeout, spec.allowed_destinations
    pool.boot_seconds = spec.boot_timeout or _BOOT_SECONDS.get(spec.provider, 900)
    pool.is_single_use, pool.is_exclusive = spec.is_single_use, spec.exclusive
    pool.has_fixed_hosts = bool(spec.host_names)
    budget_watts = spec.power_budget_watts
    pool.powered_gpus = budget_watts // (spec.gpu_watts or 1) if budget_watts else None
    if spec.provider != MANUAL:
        members = _set_members(tx, pool, members, _node_specs(spec))
    for node in members:
        if node.attempt_id is None and (has_moved or node.fabric is None):
            node.fabric = fabric_of(pool)
        if node.state == NodeState.STANDBY:
            expect_runtime(pool, node)
            if makes_others:
                nodes.forget_protections(node)
    if spec.kubernetes:
        pool_networks.start_check(tx, pool, earlier_spec)
        pool.sweep_due_at = tx.now  # It brings running attempts' policies up to date.
    details = {"spec": stored, "credentials": sorted(spec.credentials or ())}
    audit.record(tx, caller.actor, "pool.applied", None, pool.name, **details)
    return _view(tx, pool)


def _set_credentials(tx: Tx, pool: Pool, spec: PoolSpec, new: dict[str, Any]) -> None:
    changed = _changed_in_block(pool, new, _TRUSTED_IN_BLOCK)
    if spec.credentials is not None:
        pool.sealed_credentials = vault.seal(tx.settings, f"pool:{pool.name}", spec.credentials)
        pool.credential_names = sorted(spec.credentials)
    elif pool.credential_names and changed:
        raise Invalid("credentials", Message("fleet.credentials_needed_again", key=changed[0]))
    uses_ssh = spec.ssh or (spec.slurm and spec.slurm.login)
    if uses_ssh and "private_key" not in pool.credential_names:
        raise Invalid("credentials", Message("fleet.private_key_needed"))


def define_local(
    tx: Tx, spec: dict[str, Any], node_specs: Sequence[NodeSpec], is_for_first_org: bool = False
) -> None:
    """The agents on the worker's own machine. They ended with the last worker, so ask again."""
    if not node_specs and tx.get(Pool, LOCAL) is None:
        return
    pool, members = _lock_or_create(tx, LOCAL, LOCAL)
    pool.spec = spec | {"region": tx.settings.region}
    pool.is_for_first_org = is_for_first_org
    others = select(Node.name).where(
        Node.state != NodeState.REMOVED, Node.pool.is_distinct_from(LOCAL)
    )
    taken = set(tx.scalars(others))
    node_specs = [wanted for wanted in node_specs if wanted.name not in taken]
    pool.min_nodes, pool.has_fixed_hosts = len(node_specs), True
    for node in _set_members(tx, pool, members, node_specs):
        if unconfirmed.is_held(tx, node.id):
            node.credential_hash = None  # Its agent joins again, with a new one.
        expect_runtime(pool, node)
        node.boot_error = None
        node.fault = None  # Its GPUs were counted just now, and its agent reports any other.
        if node.allocation_id:
            allocation = tx.get_one(Allocation, node.allocation_id)
            if allocation.state != AllocationState.ENDING:
                allocations.restart(tx, allocation)
        elif not node.is_cordoned:
            allocations.start(tx, node)


def unavailable_local_nodes(tx: Tx, node_specs: Sequence[NodeSpec]) -> dict[str, Message]:
    """Those of the local nodes that are not going to come up, each with the reason."""
    found = {}
    names = [wanted.name for wanted in node_specs]
    for node in tx.scalars(select(Node).where(Node.name.in_(names))):
        if node.pool != LOCAL:
            found[node.name] = Message("fleet.name_taken")
        elif node.is_cordoned and node.state in (NodeState.STANDBY, NodeState.STOPPING):
            found[node.name] = Message("fleet.out_of_service", node=node.name)
        elif node.boot_error:
            found[node.name] = node.boot_error
    return found


def delete(tx: Tx, caller: Caller, name: str) -> answers.Pool:
    """It takes no new work, and `scaling` does the rest."""
    pool = _lock_as_admin(tx, caller, name)
    if name == LOCAL:
        raise Conflict(Message("fleet.local_pool_fixed"))
    pool.deleted_at, pool.min_nodes = pool.deleted_at or tx.now, 0
    pool.sweep_due_at, pool.network_check_id = tx.now, None
    for node in nodes.lock(tx, Node.pool == name):
        if node.machine is None:
            node.pool = None  # It joined by hand, and stays in the fleet.
        elif node.attempt_id is None:
            node.is_retired = True
    audit.record(tx, caller.actor, "pool.deleted", None, name)
    return _view(tx, pool)


def resume_host(tx: Tx, caller: Caller, name: str, host: str) -> answers.Pool:
    pool = _lock_as_admin(tx, caller, name)
    pool.cordoned_hosts = {key: why for key, why in pool.cordoned_hosts.items() if key != host}
    audit.record(tx, caller.actor, "pool.host_resumed", None, name, host=host)
    return _view(tx, pool)


def get(tx: Tx, caller: Caller, name: str) -> answers.Pool:
    caller.require_admin()
    pool = tx.get(Pool, name)
    if pool is None:
        raise NotFound(Message("fleet.noun_pool"))
    return _view(tx, pool)


def list_pools(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Pool]:
    caller.require_admin()
    rows = paginate(tx, select(Pool), Pool.name, paging)
    return Rows([_view(tx, pool) for pool in rows.items], rows.next_cursor)


def lock(tx: Tx, name: str) -> Pool | None:
    tx.flush()
    return tx.get(Pool, name, with_for_update={"key_share": True}, populate_existing=True)


def _lock_as_admin(tx: Tx, caller: Caller, name: str) -> Pool:
    caller.require_admin()
    pool = lock(tx, name)
    if pool is None:
        raise NotFound(Message("fleet.noun_pool"))
    return pool


def fabric_of(pool: Pool) -> str:
    return pool.spec.get("fabric") or f"pool:{pool.name}"


def runtime_of(pool: Pool) -> str:
    return _RUNTIMES.get(pool.provider) or pool.spec.get("runtime") or "container"


def expect_runtime(pool: Pool, node: Node) -> None:
    """Of the machine that is yet to be started for this node."""
    node.runtime = runtime_of(pool)
    in_pods = pool.spec.get("kubernetes", {}).get("customer_images", False)
    node.takes_images = node.runtime == "container" or in_pods


def provider_config(tx: Tx, name: str) -> ProviderConfig | None:
    pool = tx.get(Pool, name)
    if pool is None or pool.provider == MANUAL:
        return None
    sealed = pool.sealed_credentials
    credentials = vault.unseal(tx.settings, f"pool:{name}", sealed) if sealed else {}
    return ProviderConfig(pool.provider, pool.spec, credentials)


def local_folder(tx: Tx) -> str:
    return str(tx.get_one(Pool, LOCAL).spec["folder"])


def record_error(tx: Tx, name: str, error: Message, node: str | None = None) -> None:
    if pool := lock(tx, name):
        pool.last_error = Message("fleet.error_at", place=node, problem=error) if node else error
        pool.last_error_at = tx.now


def _lock_or_create(tx: Tx, name: str, provider: str) -> tuple[Pool, Sequence[Node]]:
    tx.insert_if_absent(Installation, id=1, mark=secrets.token_hex(4))
    sizes = {"min_nodes": 0, "idle_seconds": 0, "boot_seconds": 900}
    tx.insert_if_absent(Pool, name=name, provider=provider, spec={}, sweep_due_at=tx.now, **sizes)
    pool = lock(tx, name)
    if pool is None or pool.deleted_at:
        raise Conflict(Message("fleet.pool_being_deleted", pool=name))
    if pool.provider != provider:
        raise Conflict(Message("fleet.pool_has_provider", pool=name, provider=pool.provider))
    pool.failures, pool.retry_at = 0, None  # The change may be the cure.
    tx.wake(bus.SCHEDULER, bus.RECONCILER)
    return pool, nodes.lock(tx, Node.pool == name)


def _refuse_unsafe_change(pool: Pool, members: Sequence[Node], new: dict[str, Any]) -> None:
    if all(node.state == NodeState.STANDBY for node in members):
        return
    changed = [key for key in _FIXED if pool.spec[key] != new[key]]
    changed += _changed_in_block(pool, new, _FIXED_IN_BLOCK)
    if changed:
        raise Conflict(Message("fleet.pool_has_machines", key=changed[0]))


def _changed_in_block(pool: Pool, new: dict[str, Any], keys: Sequence[str]) -> list[str]:
    old_block, new_block = pool.spec.get(pool.provider, {}), new.get(pool.provider, {})
    return [key for key in keys if old_block.get(key) != new_block.get(key)]


def _node_specs(spec: PoolSpec) -> list[NodeSpec]:
    names = spec.host_names or [f"{spec.name}-{n}" for n in range(1, (spec.max_nodes or 0) + 1)]
    details: list[dict[str, Any]] = [{"name": name} for name in names]
    if spec.ssh:
        details = [host.model_dump() | d for host, d in zip(spec.ssh.hosts, details, strict=True)]
    node_specs = [NodeSpec(d["name"], spec.gpu_type, spec.gpus_per_node, d) for d in details]
    return node_specs[: spec.max_nodes]


def _set_members(
    tx: Tx, pool: Pool, members: Sequence[Node], node_specs: Sequence[NodeSpec]
) -> list[Node]:
    """Make the pool consist of these nodes. One that is left out goes when it is idle."""
    names = {wanted.name for wanted in node_specs}
    for node in members:
        node.is_retired = node.attempt_id is None and node.name not in names
    known = {node.name: node for node in tx.scalars(select(Node).where(Node.name.in_(names)))}
    filled = []
    for wanted in node_specs:
        node = known.get(wanted.name) or Node(
            id=new_id("node"), name=wanted.name, state=NodeState.REMOVED
        )
        if node.state == NodeState.REMOVED:
            nodes.reset(node, NodeState.STANDBY, pool.name)
        if node.pool != pool.name:
            raise Conflict(Message("fleet.pool_needs_name", node=wanted.name))
        node.gpu_type, node.gpus, node.region = wanted.gpu_type, wanted.gpus, pool.spec["region"]
        node.machine, node.retry_at = wanted.details, None
        filled.append(node)
    tx.add_all(filled)
    return filled


def _view(tx: Tx, pool: Pool) -> answers.Pool:
    members = tx.scalars(select(Node).filter_by(pool=pool.name, attempt_id=None)).all()
    shown = node_admin.views(tx, members)
    network_problem = pool_networks.problem_of(pool)
    derived = {
        "is_being_deleted": pool.deleted_at is not None,
        "nodes_by_state": Counter(node.state for node in shown),
        "gpus_in_use": sum(node.gpus_in_use for node in shown),
        "last_error": pool.last_error and translate(pool.last_error),
        "network_problem": network_problem and translate(network_problem),
        "cordoned_hosts": {
            # Release 0.1.0 stored English.
            host: fault if isinstance(fault, str) else translate(Message.from_json(fault))
            for host, fault in pool.cordoned_hosts.items()
        },
    }
    return answers.Pool.model_validate(vars(pool) | derived)
