"""Brings one endpoint's replicas to the number that it wants."""

from datetime import timedelta

from gardu.models import FINAL_STATES
from gardu_server.core import bus
from gardu_server.core.errors import (
    BudgetExceeded,
    InsufficientFunds,
    Invalid,
    QuotaExceeded,
    Suspended,
)
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, get_locked
from gardu_server.jobs import admission, replicas
from gardu_server.notifications.events import Event
from gardu_server.serving import crashes, price_changes, rollout, service, views
from gardu_server.serving.models import Endpoint, Replica
from gardu_server.serving.replica_templates import Blueprint

_REFUSED = (InsufficientFunds, QuotaExceeded, BudgetExceeded, Suspended)
REFUSALS = [refusal.CODE for refusal in _REFUSED]
_LONGEST_DRAIN = timedelta(minutes=30)
_WAIT_FOR_ROOM = timedelta(minutes=1)
_WAIT_AT_OLD_PRICE = timedelta(hours=1)
_STARTS_AT_ONCE = 20
_ON_ITS_WAY = ("provisioning", "starting", "running")
_NO_FUNDS = "The wallet cannot cover another replica's hold. Top it up."


class Situation:
    """What is to be done, as far as one reading shows."""

    def __init__(self, tx: Tx, endpoint: Endpoint, seen: list[views.Seen], wanted: int) -> None:
        self.revision = views.revision_of(endpoint)
        self.ended = [found for found in seen if found.job.state in FINAL_STATES]
        going = [found for found in seen if found.job.state not in (*FINAL_STATES, "stopping")]
        self.drained = [
            row.job_id
            for row, job in going
            if row.retired_at and (not job.is_serving or tx.now - row.retired_at > _LONGEST_DRAIN)
        ]
        # One that is stopping may come back, as after a lost node, so it keeps its place.
        active = [found for found in seen if not found.row.retired_at and found not in self.ended]
        current = [found for found in active if found.row.revision == self.revision]
        members = [
            rollout.Member(
                row.job_id,
                row.revision == self.revision,
                job.is_serving,
                job.state != "queued",
                job.served is not None,
            )
            for row, job in active
        ]
        waiting = [found for found in current if found.job.state == "queued"]
        self._has_none = not any(job.state in _ON_ITS_WAY for _, job in active)
        told = (job for _, job in waiting if job.reason_code)
        self.waits_for = next((self.hindrance(j.reason_code, j.reason_message) for j in told), None)
        self.is_refused = (endpoint.hindrance or {}).get("code") in REFUSALS and not waiting
        is_stuck = self.is_refused or any(
            tx.now - r.created_at > _WAIT_FOR_ROOM for r, _ in waiting
        )
        makes_room = is_stuck and (wanted > 1 or _is_price_overdue(tx, endpoint, active))
        self.moves = rollout.plan(wanted, members, makes_room=makes_room)
        if crashes.backs_off(tx, endpoint, is_serving=any(job.is_serving for _, job in active)):
            self.moves = self.moves._replace(start=0)
        self.good_news = _good_news(endpoint, current, wanted)

    def hindrance(self, code: str | None, message: str | None) -> dict[str, object]:
        message = _NO_FUNDS if code == InsufficientFunds.CODE else message or ""
        return {"code": code, "message": message, "is_total": self._has_none}

    def calls_for_work(self, endpoint: Endpoint) -> bool:
        """Apart from trying again what the wallet or a quota has refused."""
        is_told = self.is_refused or self.waits_for == endpoint.hindrance
        starts = self.moves.start and not self.is_refused
        changes = self.ended or self.drained or self.moves.retire or self.good_news
        return bool(changes or starts or not is_told)


def tend(tx: Tx, endpoint_id: str, wanted: int) -> None:
    endpoint = get_locked(tx, Endpoint, "endpoint", endpoint_id)
    seen = views.open_replicas(tx, [endpoint_id])[endpoint_id]
    for found in seen:
        if found.job.state in FINAL_STATES:
            crashes.note_end(tx, endpoint, found)
    if endpoint.is_stopped:
        return
    price_changes.follow(tx, endpoint)
    # Again, since its spec may have changed since the autoscaler read it.
    wanted = min(max(wanted, endpoint.spec["min_replicas"]), endpoint.spec["max_replicas"])
    endpoint.wanted_replicas, hindrance = wanted, endpoint.hindrance
    now = Situation(tx, endpoint, seen, wanted)
    for column, value in now.good_news.items():
        setattr(endpoint, column, value)
    if "is_proven" in now.good_news:
        service.announce(tx, endpoint, Event.ENDPOINT_READY)
    for job_id in now.drained:
        replicas.cancel(tx, job_id)
    for row, job in seen:
        if row.job_id in now.moves.retire:
            row.retired_at = tx.now
            (replicas.retire if job.is_serving else replicas.cancel)(tx, row.job_id)
    try:
        endpoint.hindrance = now.waits_for
        _start(tx, endpoint, now)
    except _REFUSED as refusal:
        endpoint.hindrance = now.hindrance(refusal.code, refusal.detail)
    except Invalid as error:  # Such as a volume or a secret that has been deleted since.
        crashes.give_up(tx, endpoint, error.code, f"A replica cannot be made: {error.detail}.")
    if endpoint.hindrance != hindrance:
        tx.wake(bus.GATEWAYS)


def _start(tx: Tx, endpoint: Endpoint, now: Situation) -> None:
    price_idr, blueprint = endpoint.price_idr_per_gpu_hour, Blueprint.load(endpoint.blueprint)
    owner = Caller("system", "member", endpoint.org_id, endpoint.member_id)
    if now.is_refused and not endpoint.wanted_replicas:  # So that requests are let in again.
        admission.admit(tx, owner, blueprint.job, price_idr)
    for _ in range(min(now.moves.start, _STARTS_AT_ONCE)):
        job_id = replicas.submit(tx, owner, endpoint.id, *blueprint, price_idr)
        mine = {"endpoint_id": endpoint.id, "revision": now.revision, "created_at": tx.now}
        tx.add(Replica(job_id=job_id, is_open=True, **mine))


def _good_news(endpoint: Endpoint, current: list[views.Seen], wanted: int) -> dict[str, object]:
    news: dict[str, object] = {}
    ready = [found for found in current if found.job.is_serving]
    if ready and not endpoint.is_proven:
        news["is_proven"] = True
    if endpoint.fallback and any(
        (job.served or timedelta()) >= crashes.HEALTHY_RUN for _, job in ready
    ):
        news["fallback"] = None
    if len(ready) >= wanted > 0 and (endpoint.failure or {}).get("code") == crashes.CRASHED:
        news["failure"] = None
    for row, job in ready if endpoint.crashes and endpoint.crashed_at else ():
        is_newer = row.created_at >= (endpoint.crashed_at or row.created_at)
        if is_newer and (job.served or timedelta()) >= crashes.HEALTHY_RUN:
            news["crashes"] = 0
    return news


def _is_price_overdue(tx: Tx, endpoint: Endpoint, active: list[views.Seen]) -> bool:
    """Only then does an endpoint's sole replica go before its successor is ready."""
    changed_at = endpoint.price_changes_at
    if changed_at is None or tx.now - changed_at < _WAIT_AT_OLD_PRICE:
        return False
    return any(row.created_at < changed_at for row, _ in active)
