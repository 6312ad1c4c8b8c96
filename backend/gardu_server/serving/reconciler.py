"""Brings one endpoint's replicas to the number that it wants, and to the list price."""

from datetime import timedelta
from typing import Any

from gardu.messages import Message
from gardu.models import FINAL_STATES
from gardu_server.billing import cpu_prices, prices
from gardu_server.core import bus
from gardu_server.core.errors import (
    BudgetExceeded,
    InsufficientFunds,
    Invalid,
    QuotaExceeded,
    Suspended,
)
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import get_locked
from gardu_server.jobs import replicas
from gardu_server.jobs.submission import admission
from gardu_server.notifications.events import Event
from gardu_server.serving import crashes, rollout, service, views
from gardu_server.serving.models import Endpoint, Replica, stored_reason
from gardu_server.serving.replica_templates import ReplicaTemplate
from gardu_server.serving.views import OpenReplica

_REFUSALS = (InsufficientFunds, QuotaExceeded, BudgetExceeded, Suspended)
_REFUSAL_CODES = [refusal.CODE for refusal in _REFUSALS]
_LONGEST_DRAIN = timedelta(minutes=30)
_WAIT_FOR_ROOM = timedelta(minutes=1)
_WAIT_AT_OLD_PRICE = timedelta(hours=1)
_STARTS_AT_ONCE = 20
_PLACED = ("provisioning", "starting", "running")
_PRICE_NOTICE = timedelta(days=1)


class Plan:
    """What one reading of an endpoint and its replicas shows must be done."""

    def __init__(self, tx: Tx, endpoint: Endpoint, seen: list[OpenReplica], wanted: int) -> None:
        self.revision = endpoint.revision
        self.ended = [found for found in seen if found.job.state in FINAL_STATES]
        self.drained = [found.row.job_id for found in seen if _has_drained(tx, found)]
        # One that is stopping may come back, as after a lost node, so it keeps its place.
        active = [found for found in seen if not found.row.retired_at and found not in self.ended]
        current = [found for found in active if found.row.revision == self.revision]
        queued = [found for found in current if found.job.state == "queued"]

        self._has_no_replica = not any(job.state in _PLACED for _, job in active)
        self.blocked_by = None
        for _, job in queued:
            if job.reason_code and job.reason_message:
                self.blocked_by = self.blocker(job.reason_code, job.reason_message)
                break
        self.is_refused = (endpoint.blocked_by or {}).get("code") in _REFUSAL_CODES and not queued

        has_waited = any(tx.now - row.created_at > _WAIT_FOR_ROOM for row, _ in queued)
        is_stuck = self.is_refused or has_waited
        makes_room = is_stuck and (wanted > 1 or _is_price_overdue(tx, endpoint, active))
        candidates = [
            rollout.Candidate(
                row.job_id,
                is_current=row.revision == self.revision,
                is_ready=job.is_serving,
                is_placed=job.state != "queued",
                has_served=job.served is not None,
            )
            for row, job in active
        ]
        self.moves = rollout.plan(wanted, candidates, makes_room=makes_room)
        if crashes.backs_off(tx, endpoint, is_serving=any(job.is_serving for _, job in active)):
            self.moves = self.moves._replace(start=0)
        self.health_updates = _health_updates(endpoint, current, wanted)

    def blocker(self, code: str, message: Message) -> dict[str, Any]:
        """A value for `Endpoint.blocked_by`."""
        if code == InsufficientFunds.CODE:
            message = Message("serving.no_funds_for_replica")
        return stored_reason(code, message) | {"is_total": self._has_no_replica}

    def has_work(self, endpoint: Endpoint) -> bool:
        """Apart from trying again what the wallet or a quota has refused."""
        if self.ended or self.drained or self.moves.retire or self.health_updates:
            return True
        if self.is_refused:
            return False
        return self.moves.start > 0 or self.blocked_by != endpoint.blocked_by


def reconcile(tx: Tx, endpoint_id: str, wanted: int) -> None:
    endpoint = get_locked(tx, Endpoint, Message("serving.noun_endpoint"), endpoint_id)
    seen = views.open_replicas(tx, [endpoint_id])[endpoint_id]
    for found in seen:
        if found.job.state in FINAL_STATES:
            crashes.handle_end(tx, endpoint, found)
    if endpoint.is_stopped:
        return
    _announce_or_apply_price(tx, endpoint)
    spec = endpoint.spec  # It may have changed since the autoscaler read it.
    endpoint.wanted_replicas = min(max(wanted, spec.min_replicas), spec.max_replicas)
    plan = Plan(tx, endpoint, seen, endpoint.wanted_replicas)
    for column, value in plan.health_updates.items():
        setattr(endpoint, column, value)
    if "is_proven" in plan.health_updates:
        service.announce(tx, endpoint, Event.ENDPOINT_READY)
    for job_id in plan.drained:
        replicas.cancel(tx, job_id)
    for row, job in seen:
        if row.job_id in plan.moves.retire:
            row.retired_at = tx.now
            stop = replicas.retire if job.is_serving else replicas.cancel
            stop(tx, row.job_id)
    was_blocked_by, endpoint.blocked_by = endpoint.blocked_by, plan.blocked_by
    try:
        _start_replicas(tx, endpoint, plan)
    except _REFUSALS as refusal:
        endpoint.blocked_by = plan.blocker(refusal.code, refusal.message)
    except Invalid as error:  # Such as a volume or a secret that has been deleted since.
        message = Message("serving.cannot_make_replica", problem=error.message)
        crashes.give_up(tx, endpoint, error.code, message)
    if endpoint.blocked_by != was_blocked_by:
        tx.wake(bus.GATEWAYS)


def _start_replicas(tx: Tx, endpoint: Endpoint, plan: Plan) -> None:
    template = ReplicaTemplate.model_validate(endpoint.template)
    price_idr = endpoint.price_idr_per_gpu_hour
    owner = endpoint.submitter
    if plan.is_refused and not endpoint.wanted_replicas:  # So that requests are let in again.
        admission.admit(tx, owner, template.job, price_idr)
    for _ in range(min(plan.moves.start, _STARTS_AT_ONCE)):
        job_id = replicas.submit(tx, owner, endpoint.id, template.job, template.service, price_idr)
        shared = {"endpoint_id": endpoint.id, "revision": plan.revision, "created_at": tx.now}
        tx.add(Replica(job_id=job_id, is_open=True, **shared))


def _has_drained(tx: Tx, replica: OpenReplica) -> bool:
    row, job = replica
    if row.retired_at is None or job.state in (*FINAL_STATES, "stopping"):
        return False
    return not job.is_serving or tx.now - row.retired_at > _LONGEST_DRAIN


def _health_updates(
    endpoint: Endpoint, current: list[OpenReplica], wanted: int
) -> dict[str, object]:
    """The endpoint's columns that change because its replicas are doing well."""
    ready = [found for found in current if found.job.is_serving]
    steady = [row for row, job in ready if job.served and job.served >= crashes.HEALTHY_RUN]
    crashed_at = endpoint.crashed_at
    updates: dict[str, object] = {}
    if ready and not endpoint.is_proven:
        updates["is_proven"] = True
    if steady and endpoint.fallback:
        updates["fallback"] = None
    if len(ready) >= wanted > 0 and (endpoint.failure or {}).get("code") == crashes.CRASHED:
        updates["failure"] = None
    if endpoint.crashes and crashed_at and any(row.created_at >= crashed_at for row in steady):
        updates["crashes"] = 0
    return updates


def _is_price_overdue(tx: Tx, endpoint: Endpoint, active: list[OpenReplica]) -> bool:
    """Only then does an endpoint's sole replica go before its successor is ready."""
    changed_at = endpoint.price_changes_at
    if changed_at is None or tx.now - changed_at < _WAIT_AT_OLD_PRICE:
        return False
    return any(row.created_at < changed_at for row, _ in active)


def is_price_change_due(tx: Tx, endpoint: Endpoint) -> bool:
    new_idr = _new_price_idr(tx, endpoint)
    if new_idr != endpoint.next_price_idr_per_gpu_hour:
        return True
    return new_idr is not None and tx.now >= (endpoint.price_changes_at or tx.now)


def _announce_or_apply_price(tx: Tx, endpoint: Endpoint) -> None:
    if not is_price_change_due(tx, endpoint):
        return
    new_idr = _new_price_idr(tx, endpoint)
    if new_idr is None:
        endpoint.next_price_idr_per_gpu_hour = endpoint.price_changes_at = None
    elif new_idr == endpoint.next_price_idr_per_gpu_hour:
        endpoint.price_idr_per_gpu_hour, endpoint.next_price_idr_per_gpu_hour = new_idr, None
    else:
        endpoint.next_price_idr_per_gpu_hour = new_idr
        endpoint.price_changes_at = at = tx.now + _PRICE_NOTICE
        change = {
            "before_idr": endpoint.price_idr_per_gpu_hour,
            "after_idr": new_idr,
            "at": at.isoformat(),
        }
        audit.record(
            tx, "system", Event.ENDPOINT_PRICE_NOTICE, endpoint.org_id, endpoint.id, **change
        )
        service.announce(tx, endpoint, Event.ENDPOINT_PRICE_NOTICE, **change)


def _new_price_idr(tx: Tx, endpoint: Endpoint) -> int | None:
    price_idr = _todays_price_idr(tx, endpoint)
    return None if price_idr == endpoint.price_idr_per_gpu_hour else price_idr


def _todays_price_idr(tx: Tx, endpoint: Endpoint) -> int | None:
    spec = endpoint.spec
    if not spec.gpus_per_node:
        return cpu_prices.idr_per_hour(cpu_prices.current(tx, endpoint.org_id), *spec.size)
    # One pass looks at every endpoint, and most of them ask the same.
    known = tx.info.setdefault("rates", {})
    key = spec.gpu_type, spec.tier, endpoint.org_id
    if key not in known:
        known[key] = prices.rates(tx, *key)
    rate = prices.rate_in(known[key], spec.region)
    return rate.price_idr if rate else None
