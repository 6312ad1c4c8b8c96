"""Sweeps: one job for each point of a grid, capped and cancelled as one."""

from collections import Counter
from typing import Any

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.job import JobSpec
from gardu.spec.sweep import as_text
from gardu_server.billing.metering import meters
from gardu_server.core.errors import Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped
from gardu_server.jobs import service
from gardu_server.jobs.models import Job, Sweep
from gardu_server.jobs.submission import admission, trials


def submit(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Sweep:
    org_id = caller.require(Permission.RUN_JOBS)
    if spec.sweep is None:
        raise Invalid("sweep", Message("jobs.sweep_required"))
    grid = {name: list(map(as_text, values)) for name, values in spec.sweep.grid.items()}
    offers = trials.quote_each(tx, org_id, spec)
    after = trials.admit(tx, caller, offers)
    sweep = Sweep(
        id=new_id("sweep"),
        org_id=org_id,
        member_id=caller.member_id,
        name=spec.name,
        grid=grid,
        max_concurrent=spec.sweep.max_concurrent,
        created_at=tx.now,
    )
    tx.add(sweep)
    tx.flush()
    for offer in offers:
        admission.enqueue(tx, caller, offer, after, sweep_id=sweep.id)
    return _view(tx, sweep)


def get(tx: Tx, caller: Caller, sweep_id: str) -> answers.Sweep:
    return _view(tx, _find(tx, caller.require(Permission.SEE_JOBS), sweep_id))


def list_sweeps(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Sweep]:
    query = scoped(Sweep, caller.require(Permission.SEE_JOBS))
    rows = paginate(tx, query, Sweep.id, paging, newest_first=True)
    return Rows([_view(tx, sweep) for sweep in rows.items], rows.next_cursor)


def cancel(tx: Tx, caller: Caller, sweep_id: str) -> answers.Sweep:
    org_id = caller.require(Permission.RUN_JOBS)
    lock_org(tx, org_id)
    sweep = _find(tx, org_id, sweep_id)
    if sweep.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    unfinished = select(Job).filter_by(sweep_id=sweep.id, finished_at=None).order_by(Job.id)
    for job in tx.scalars(unfinished).all():
        service.cancel_job(tx, job)
    return _view(tx, sweep)


def _find(tx: Tx, org_id: str, sweep_id: str) -> Sweep:
    return get_scoped(tx, Sweep, org_id, Message("jobs.noun_sweep"), id=sweep_id)


def _view(tx: Tx, sweep: Sweep) -> answers.Sweep:
    query = select(Job.id, Job.state).filter_by(sweep_id=sweep.id).order_by(Job.id)
    states = dict(tx.execute(query).all())
    counts = Counter(states.values())
    cost_idr, refunded_idr = meters.totals_idr(tx, states)
    state = "running"
    if counts.keys() <= set(answers.FINAL_STATES):
        state = next(found for found in ("cancelled", "failed", "succeeded") if found in counts)
    status: dict[str, Any] = {
        "state": state,
        "job_ids": list(states),
        "jobs_by_state": counts,
        "cost_idr": cost_idr,
        "refunded_idr": refunded_idr,
    }
    return answers.Sweep.model_validate(vars(sweep) | status)
