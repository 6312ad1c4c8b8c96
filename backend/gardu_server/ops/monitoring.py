"""`/metrics` and `/healthz`, on an address of their own so that the public never reaches them."""

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import REGISTRY, MetricsHandler
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from gardu.errors import GarduError
from gardu_server.billing import wallets
from gardu_server.billing.metering import meters, refunds
from gardu_server.core import loop, outbox
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.core.settings import Settings
from gardu_server.fleet import capacity
from gardu_server.jobs import views


class _Handler(MetricsHandler):
    timeout = 10

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if path == "/metrics":
            super().do_GET()
        elif path != "/healthz":
            self._answer(404, "There are only /metrics and /healthz.")
        elif stuck := loop.stuck():  # Not for a database that is away: a restart would not help.
            self._answer(503, f"stuck: {', '.join(stuck)}")
        else:
            self._answer(200, "ok")

    def _answer(self, status: int, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


@contextmanager
def listening(settings: Settings, *collectors: Collector) -> Iterator[None]:
    if settings.metrics_address is None:
        yield
        return
    host, _, port = settings.metrics_address.rpartition(":")

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]"), int(port)), _Handler)
    except OSError as error:
        address = settings.metrics_address
        raise GarduError(f"cannot serve metrics on {address}: {error.strerror}") from None
    for collector in collectors:
        REGISTRY.register(collector)
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        for collector in collectors:
            REGISTRY.unregister(collector)


class Gauges(Collector):
    """The whole platform's figures, read from the database at each scrape."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def describe(self) -> list[Metric]:
        return []  # Or registering would read the database.

    def collect(self) -> Iterator[Metric]:
        try:
            with self._platform.read() as tx:
                found = list(_read(tx))
        except (OperationalError, PoolTimeout):
            found = []
        yield _gauge("database_up", "Whether this API can read the database.", bool(found))
        yield from found


def _read(tx: Tx) -> Iterator[Metric]:
    def age_seconds(moment: datetime | None) -> float:
        return max(0, (tx.now - moment).total_seconds()) if moment else 0

    fleet = capacity.now(tx)
    balance_idr, held_idr = wallets.totals_idr(tx)
    next_due_at = min((due_at for _, due_at in meters.next_due(tx, 1)), default=None)
    yield _labelled("jobs", "Jobs that have not ended.", "state", views.unfinished_by_state(tx))
    waited_seconds = age_seconds(views.longest_wait_since(tx))
    yield _gauge("queue_longest_wait_seconds", "The oldest job's.", waited_seconds)
    yield _labelled("nodes", "Nodes.", "state", fleet.nodes_by_state)
    yield _gauge("nodes_faulty", "Cordoned for a fault of their hardware.", fleet.faulty_nodes)
    yield _labelled("gpus", "GPUs in the fleet.", "gpu_type", fleet.gpus)
    yield _labelled("gpus_claimed", "GPUs that jobs hold.", "gpu_type", fleet.claimed_gpus)
    yield _gauge("tasks_resent", "Unfinished tasks that had to be sent again.", outbox.resent(tx))
    yield _gauge("metering_lag_seconds", "How late the latest meter is.", age_seconds(next_due_at))
    yield _gauge("refunds_pending", "Refunds that wait for an admin.", refunds.count_pending(tx))
    yield _gauge("database_is_copy", "Whether it awaits a take-over.", timelines.is_copy(tx))
    yield _gauge("wallets_balance_idr", "All wallets together.", balance_idr)
    yield _gauge("wallets_held_idr", "What running jobs hold of that.", held_idr)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gardu_{name}", meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"gardu_{name}", meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family
