"""The loop that scales every endpoint. It reads all at once, and writes only where it must."""

from contextlib import AbstractContextManager

from sqlalchemy import select

from gardu_server.billing import wallets
from gardu_server.core import bus
from gardu_server.core.leases import Lease
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.serving import reconciler, traffic, views
from gardu_server.serving.autoscaler import Autoscaler, Policy
from gardu_server.serving.models import Endpoint

_LEASE_SECONDS = 6
_RETRY_REFUSED_SECONDS = 10


class Controller:
    """What it remembers may be lost: a new leader only waits out one more scale_down_delay."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._lease = Lease(bus.ENDPOINTS, _LEASE_SECONDS)
        self._scalers: dict[str, Autoscaler] = {}
        self._refused: dict[str, tuple[int, float]] = {}  # What the wallet had, and when.

    def running(self) -> AbstractContextManager[None]:
        return running_loop(self._platform, bus.ENDPOINTS, self.step, period_seconds=1)

    def step(self) -> None:
        with self._platform.read() as tx:
            work = self._find_work(tx)
        if not (work or self._scalers):
            return
        if not self._lease.lead(self._platform):
            self._scalers.clear()
            return
        for endpoint_id, wanted in work.items():
            with (
                suppress_and_log("endpoint", endpoint_id=endpoint_id),
                self._platform.write() as tx,
            ):
                reconciler.reconcile(tx, endpoint_id, wanted)

    def _find_work(self, tx: Tx) -> dict[str, int]:
        """The endpoints to reconcile, with the number of replicas that each should have."""
        seen = views.open_replicas(tx)
        query = select(Endpoint).where(~Endpoint.is_stopped | Endpoint.id.in_(seen))
        endpoints, work = tx.scalars(query).all(), {}
        loads = traffic.loads(tx) if endpoints else {}
        running = {endpoint.id for endpoint in endpoints if not endpoint.is_stopped}
        self._scalers = {id_: scaler for id_, scaler in self._scalers.items() if id_ in running}
        self._refused = {id_: tried for id_, tried in self._refused.items() if id_ in running}
        blocked_orgs = {endpoint.org_id for endpoint in endpoints if endpoint.blocked_by}
        funds = wallets.funds_by_org(tx, blocked_orgs) if blocked_orgs else {}
        for endpoint in endpoints:
            own = seen[endpoint.id]
            wanted = 0 if endpoint.is_stopped else self._scale(tx, endpoint, own, loads)
            plan = reconciler.Plan(tx, endpoint, own, wanted)
            if (
                plan.has_work(endpoint)
                or wanted != endpoint.wanted_replicas
                or (not endpoint.is_stopped and reconciler.is_price_change_due(tx, endpoint))
                or (plan.is_refused and self._may_retry(tx, endpoint, funds[endpoint.org_id]))
            ):
                work[endpoint.id] = wanted
        return work

    def _scale(
        self, tx: Tx, endpoint: Endpoint, seen: list[views.OpenReplica], loads: dict[str, float]
    ) -> int:
        now_s = tx.now.timestamp()
        policy = Policy(**endpoint.spec.model_dump(include={*Policy._fields}))
        if endpoint.id not in self._scalers:
            is_scaled_up = endpoint.wanted_replicas > policy.min_replicas
            self._scalers[endpoint.id] = Autoscaler(now_s, endpoint.wanted_replicas * is_scaled_up)
        active = [job for row, job in seen if not row.retired_at]
        ready = sum(job.is_serving for job in active)
        # A cold start goes on even if the request that began it has given up.
        is_booting = any(job.state != "queued" and job.served is None for job in active)
        load = loads.get(endpoint.id, 0 if is_booting and not ready else None)
        return self._scalers[endpoint.id].step(policy, now_s, load, ready)

    def _may_retry(self, tx: Tx, endpoint: Endpoint, funds: wallets.Funds) -> bool:
        had_idr, at_s = self._refused.get(endpoint.id, (0, 0))
        if funds.available_idr <= had_idr and tx.now.timestamp() - at_s < _RETRY_REFUSED_SECONDS:
            return False
        self._refused[endpoint.id] = funds.available_idr, tx.now.timestamp()
        return True
