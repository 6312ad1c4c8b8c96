"""`gardu up`: the whole platform in one process, with its agents as children."""

import json
import threading
import time
from pathlib import Path

from gardu.errors import GarduError
from gardu.files.private import write_private
from gardu.money import format_idr
from gardu.protocol.agent import CPU_TYPE
from gardu.terminal import tell
from gardu_server.app import accounting
from gardu_server.app.server import listen, running_api
from gardu_server.billing import cpu_prices, credits, prices
from gardu_server.billing.cpu_prices import CpuPriceIn
from gardu_server.core.errors import Conflict, NotFound, Unauthenticated
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.process import idle_until, stop_requests
from gardu_server.core.recovery import unconfirmed
from gardu_server.fleet import node_admin, nodes
from gardu_server.fleet.pools import NodeSpec
from gardu_server.identity import accounts, keys, users
from gardu_server.identity.login import links, sign_in
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops.backup import recovery
from gardu_server.ops.monitoring import Gauges, listening
from gardu_server.ops.schema import locked_folder, prepare_data_dir
from gardu_worker import local_pool, service

DEMO_CREDIT_IDR = 10_000_000
# Examples, so that a first job can run. An admin's own prices replace them.
EXAMPLE_CPU_PRICE_IDR = 10_000
EXAMPLE_GPU_PRICE_IDR = 74_000
EXAMPLE_NO_GPU_PRICE = CpuPriceIn(price_idr_per_cpu_hour=4_000, price_idr_per_gib_hour=500)
_NODES_TIMEOUT_SECONDS = 60
_PENDING_FILE = ".credentials.json"


def up(
    platform: Platform, port: int, node_specs: list[NodeSpec], runtime: str, is_fallback: bool
) -> None:
    data_dir = platform.settings.data_dir
    prepare_data_dir(data_dir)
    with (
        locked_folder(data_dir, f"'gardu up' is already running on {data_dir}"),
        stop_requests() as stop,
        listen("127.0.0.1", port) as listener,
        recovery.watching(platform),
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if platform.settings.public_url is None:
            local = {"public_url": url, "app_domain": "localhost"}
            platform.settings = platform.settings.model_copy(update=local)
        file = data_dir / "credentials.json"
        credentials = {"url": url} | _credentials(platform, file, url, node_specs)
        local_pool.define(platform, url, node_specs, runtime, is_fallback)
        started = threading.Event()
        with (
            running_api(platform, listener, started.is_set),
            listening(platform.settings, Gauges(platform)),
            accounting.running(platform),
            service.running(platform),
            local_pool.running(platform, node_specs),
        ):
            if _await_nodes(platform, node_specs, stop):
                write_private(file, json.dumps(credentials, indent=2) + "\n")
                file.with_name(_PENDING_FILE).unlink()
                started.set()
                _print_summary(platform, url, file, node_specs, runtime)
                _print_sharing(platform, node_specs)
                _print_dashboard_link(platform, credentials["demo_org_id"])
                for warning in recovery.warnings(platform):
                    tell(warning)
                idle_until(stop)
            tell("Stopping. Running jobs get their grace period, and restart with the platform.")


def _credentials(
    platform: Platform, file: Path, url: str, node_specs: list[NodeSpec]
) -> dict[str, str]:
    """The keys of an earlier start on this folder, or new ones."""
    # The file's appearance says "ready", so until then new keys wait under another name.
    pending = file.with_name(_PENDING_FILE)
    if file.exists():
        write_private(pending, file.read_text())
        if f'"{url}"' not in pending.read_text():
            file.unlink()  # It would send a client to the old port.
    with platform.write() as tx:
        for gpu_type in {CPU_TYPE, *(node.gpu_type for node in node_specs)}:
            if not prices.rates(tx, gpu_type):
                price_idr = EXAMPLE_CPU_PRICE_IDR if gpu_type == CPU_TYPE else EXAMPLE_GPU_PRICE_IDR
                prices.set_price(tx, SYSTEM, gpu_type, price_idr)
        if not cpu_prices.was_ever_set(tx):
            cpu_prices.set_price(tx, SYSTEM, EXAMPLE_NO_GPU_PRICE)
        if kept := _kept_credentials(tx, pending):
            if _is_on_hold(tx, kept["admin_key"]):
                kept["admin_key"] = keys.bootstrap(tx, force=True).api_key
            if _is_on_hold(tx, kept["demo_key"]):
                key = accounts.create_owner_key(tx, SYSTEM, kept["demo_org_id"], "after a restore")
                kept["demo_key"] = key.api_key
            write_private(pending, json.dumps(kept))
            return kept
        org = accounts.create_org(tx, SYSTEM, "Demo")
        credits.grant(tx, SYSTEM, org.id, DEMO_CREDIT_IDR, "Demo credit")
        admin_key = keys.bootstrap(tx, force=True).api_key
        made = {"admin_key": admin_key, "demo_key": org.api_key, "demo_org_id": org.id}
        write_private(pending, json.dumps(made))
        return made


def _kept_credentials(tx: Tx, file: Path) -> dict[str, str] | None:
    try:
        saved = json.loads(file.read_bytes())
        kept = {name: saved[name] for name in ("admin_key", "demo_key", "demo_org_id")}
        accounts.first_owner(tx, SYSTEM, kept["demo_org_id"])  # It may have been erased.
    except (OSError, ValueError, KeyError, TypeError, NotFound, Conflict):
        return None
    return kept


def _is_on_hold(tx: Tx, secret: str) -> bool:
    try:
        keys.authenticate(tx, secret)
    except Unauthenticated as error:
        return isinstance(error, unconfirmed.OnHold)
    return False


def _await_nodes(platform: Platform, node_specs: list[NodeSpec], stop: threading.Event) -> bool:
    deadline = time.monotonic() + _NODES_TIMEOUT_SECONDS
    began = platform.clock()
    while True:
        with platform.read() as tx:
            missing = {node.name for node in node_specs} - nodes.heard_since(tx, began)
        missing -= local_pool.unavailable_nodes(platform, node_specs).keys()
        if not missing:
            return True
        if time.monotonic() > deadline:
            log_file = platform.settings.data_dir / "nodes" / min(missing) / "agent.log"
            raise GarduError(f"the node {min(missing)} did not come up; see {log_file}")
        if stop.wait(0.05):
            return False


def _print_summary(
    platform: Platform, url: str, file: Path, node_specs: list[NodeSpec], runtime: str
) -> None:
    absent = local_pool.unavailable_nodes(platform, node_specs)
    present = [node for node in node_specs if node.name not in absent]
    fleet = ", ".join(f"{m.name} ({m.gpus} × {m.gpu_type})" for m in present) or "none"
    tell(f"Gardu is up at {url}")
    tell(f"  Nodes: {fleet}")
    for name, reason in absent.items():
        tell(f"  Not running: {name} ({reason})")
    tell(f"  Keys:  {file}")
    tell(f"  The demo organisation starts with {format_idr(DEMO_CREDIT_IDR)} of demo credit.")
    if runtime == "process":
        tell(
            "  Jobs run as your own user, with no isolation: share keys only with those you trust."
        )
    elif runtime:
        tell(f"  Jobs are kept apart by the {runtime} runtime.")


def _print_sharing(platform: Platform, node_specs: list[NodeSpec]) -> None:
    absent = local_pool.unavailable_nodes(platform, node_specs)
    names = [node.name for node in node_specs if node.name not in absent]
    if not names:
        return
    with platform.read() as tx:
        node = node_admin.get(tx, SYSTEM, min(names))
    if node.sharing in ("one_org", "first_org"):
        tell(f"  {node.sharing_reason} See: gardu admin node {node.name}")


def _print_dashboard_link(platform: Platform, org_id: str) -> None:
    with platform.write() as tx:
        token = sign_in.operators_link(tx, None, org_id=org_id, as_admin=True)
        # Whoever starts the platform can open its database, so there is nothing to confirm.
        operator = users.find_or_add(tx, None, "Operator")
        memberships = users.memberships(tx, operator.id)
        unconfirmed.lift(tx, operator.id, *(one.member_id for one in memberships))
    tell("  Open the dashboard with this link, which works once, for an hour:")
    tell(f"  {links.url_of(platform.settings, token)}")
