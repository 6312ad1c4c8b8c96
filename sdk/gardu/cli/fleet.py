"""`gardu admin`: nodes and pools."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import DryRun, connect
from gardu.cli.output import AsJson, print_json, show, show_list
from gardu.cli.secrets import read_secret
from gardu.cli.views import show_samples
from gardu.errors import InputError
from gardu.models import Node, Pool
from gardu.terminal import local_time, print_rows, tell
from gardu.units import format_bytes

app = typer.Typer()
pools = typer.Typer(no_args_is_help=True, help="Nodes that grow and shrink with the queue.")
app.add_typer(pools, name="pool")

Fabric = Annotated[str | None, Option(help="The network fabric. A job never spans two.")]
Leaf = Annotated[str | None, Option(help="The InfiniBand leaf switch.")]
NvlinkDomain = Annotated[str | None, Option(help="The supernode, such as an NVL72 rack.")]
NodeName = Annotated[str, Argument(help="The node's name.")]
PoolName = Annotated[str, Argument(help="The pool's name.")]


def _show_state(node: Node, as_json: bool) -> None:
    text = f"{node.name} is {node.state}, with {node.gpus_in_use} GPUs in use."
    show(node, as_json, f"{text} {node.reason or ''}".rstrip())


def _show_protections(node: Node) -> None:
    rows = [("Sharing", node.sharing_reason), ("Protections", ", ".join(node.protections))]
    if node.cpus and node.memory_mib:
        rows.append(("For jobs", f"{node.cpus:g} cpus, {format_bytes(node.memory_mib * 2**20)}"))
    for one in node.missing_protections:
        rows += [(f"Lacks {one.protection}", one.reason), ("  To fix", one.fix)]
    print_rows((name, text) for name, text in rows if text)


@app.command()
def join_token(
    pool: Annotated[str | None, Option(help="A manual pool to join.")] = None,
    region: Annotated[str | None, Option(help="The region that the machine is in.")] = None,
    fabric: Fabric = None,
    leaf: Leaf = None,
    nvlink_domain: NvlinkDomain = None,
    as_json: AsJson = False,
) -> None:
    """Print a token with which one machine can join, once."""
    token = connect().admin.create_join_token(
        pool=pool, region=region, fabric=fabric, leaf=leaf, nvlink_domain=nvlink_domain
    )
    show(token, as_json, token.token)


@app.command()
def nodes(as_json: AsJson = False) -> None:
    """List the fleet."""
    found = list(connect().admin.nodes())
    show_list(
        found,
        as_json,
        "name state type=gpu_type in_use runtime sharing lacks version=agent_version region "
        "fabric leaf nvlink_domain pool heard=last_heard_at reason",
        in_use=lambda node: f"{node.gpus_in_use}/{node.gpus}",
        lacks=lambda node: ",".join(one.protection for one in node.missing_protections),
    )
    limited = [node.name for node in found if node.sharing in ("one_org", "first_org")]
    if limited and not as_json:
        tell(
            f"Nodes that serve one organisation at a time: {len(limited)}. "
            f"For why, and the fix: gardu admin node {limited[0]}"
        )


@app.command("node")
def show_node(node_name: NodeName, as_json: AsJson = False) -> None:
    """Show a node, its hardware and its GPUs' latest figures."""
    client = connect()
    node = client.admin.node(node_name)
    _show_state(node, as_json)
    if as_json:
        return
    _show_protections(node)
    hardware = dict(node.hardware or {})
    links = hardware.pop("links", None) or []
    print_rows((name, json.dumps(value)) for name, value in hardware.items())
    print_rows((f"GPU{number}", *row) for number, row in enumerate(links))
    recent = list(client.admin.telemetry(node_name, limit=4 * node.gpus))
    latest = {sample.device: sample for sample in reversed(recent)}
    show_samples((latest[device] for device in sorted(latest)), as_json)


@app.command()
def topology(
    node_name: NodeName,
    fabric: Fabric = None,
    leaf: Leaf = None,
    nvlink_domain: NvlinkDomain = None,
    as_json: AsJson = False,
) -> None:
    """Say how a node is joined to others. A level that is left out is cleared."""
    node = connect().admin.set_topology(
        node_name, fabric=fabric, leaf=leaf, nvlink_domain=nvlink_domain
    )
    levels = {"fabric": node.fabric, "leaf": node.leaf, "NVLink domain": node.nvlink_domain}
    show(node, as_json, f"{node.name}: " + ", ".join(f"{k} {v or '-'}" for k, v in levels.items()))


@app.command()
def cordon(node_name: NodeName, as_json: AsJson = False) -> None:
    """Give a node no new work. Its jobs go on."""
    _show_state(connect().admin.cordon(node_name), as_json)


@app.command()
def drain(node_name: NodeName, as_json: AsJson = False) -> None:
    """Give a node no new work, and move its jobs away gracefully."""
    _show_state(connect().admin.drain(node_name), as_json)


@app.command()
def resume(node_name: NodeName, as_json: AsJson = False) -> None:
    """Let a node take work again; after a hardware fault, once it passes a self-test."""
    _show_state(connect().admin.resume(node_name), as_json)


@app.command()
def remove(node_name: NodeName, as_json: AsJson = False) -> None:
    """Take an idle node out of the fleet."""
    _show_state(connect().admin.remove_node(node_name), as_json)


@app.command()
def revoke(node_name: NodeName, as_json: AsJson = False) -> None:
    """Stop a node's credential from working, at once. Its jobs restart elsewhere."""
    _show_state(connect().admin.revoke_node(node_name), as_json)


def _sizes(pool: Pool) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sorted(pool.nodes_by_state.items()))
    remarks = [f"{host} cordoned" for host in pool.cordoned_hosts]
    return "; ".join([counts or "no nodes", *remarks, *["being deleted"] * pool.is_being_deleted])


@pools.command()
def apply(
    file: Annotated[Path, Argument(help="The pool's YAML or JSON file.")],
    credential: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="Read a credential from a file. Repeatable."),
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Make a pool from a YAML or JSON file, or change it."""
    from gardu.spec.loading import load_pool

    credentials = {}
    for name, _, source in (pair.partition("=") for pair in credential or ()):
        if not (source and Path(source).expanduser().exists()):
            raise InputError("--credential takes NAME=FILE, and that file does not exist")
        credentials[name] = read_secret(Path(source))
    spec = load_pool(file, **({"credentials": credentials} if credentials else {}))
    if dry_run:
        print(spec.model_dump_json(indent=2, exclude={"credentials"}, exclude_none=True))
        return
    client = connect()
    pool = client.admin.apply_pool(spec.model_dump(exclude_unset=True))
    is_priced = any(found.name == spec.gpu_type for found in client.gpu_types())
    show(pool, as_json, f"{pool.name}: {_sizes(pool)}. Its nodes dial {pool.spec['server_url']}.")
    if not is_priced:
        tell(f"It is not for sale until it has a price: gardu admin price {spec.gpu_type} AMOUNT")


@pools.command("ls")
def list_pools(as_json: AsJson = False) -> None:
    """List pools."""
    show_list(
        connect().admin.pools(),
        as_json,
        "name provider type nodes in_use=gpus_in_use last_error network_problem",
        type=lambda pool: pool.spec.get("gpu_type"),
        nodes=_sizes,
        last_error=lambda p: p.last_error and f"{local_time(p.last_error_at)}: {p.last_error}",
    )


@pools.command("show")
def show_pool(name: PoolName) -> None:
    """Print a pool as JSON."""
    print_json(connect().admin.pool(name))


@pools.command("resume")
def resume_host(
    name: PoolName,
    host: Annotated[str, Argument(help="The machine's name in Kubernetes or Slurm.")],
    as_json: AsJson = False,
) -> None:
    """Let Kubernetes or Slurm use a machine again that had a hardware fault."""
    pool = connect().admin.resume_host(name, host)
    show(pool, as_json, f"{pool.name}: {_sizes(pool)}.")


@pools.command("rm")
def delete_pool(name: PoolName, as_json: AsJson = False) -> None:
    """Delete a pool, once its jobs have ended and its machines are gone."""
    pool = connect().admin.delete_pool(name)
    show(pool, as_json, f"{pool.name}: {_sizes(pool)}.")
