"""Sweeps: one job for each point of a grid, capped and cancelled as one."""

from collections import Counter
from dataclasses import replace

from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.job import JobSpec, Trial, repeated, trials
from gardu.spec.sweep import as_text
from gardu_server.billing.metering import meters
from gardu_server.core.errors import Invalid
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped
from gardu_server.jobs import workloads
from gardu_server.jobs.ending import stopping
from gardu_server.jobs.models import Job, Sweep
from gardu_server.jobs.submission import admission
from gardu_server.jobs.submission.quotes import Quote, quote


def estimate(tx: Tx, org_id: str, spec: JobSpec) -> answers.Estimate:
    """Where their data puts trials in regions with different prices, the dearest's rates."""
    offers = _quote_trials(tx, org_id, spec)
    dearest = max(offers, key=lambda offer: offer.terms.price_idr_per_gpu_hour).estimate
    limits_idr = [offer.terms.max_cost_idr or 0 for offer in offers]
    regions = {offer.estimate.region for offer in offers}
    max_cost_idr = dearest.max_cost_idr and sum(limits_idr)
    region = dearest.region if len(regions) == 1 else None
    return dearest.model_copy(update={"max_cost_idr": max_cost_idr, "region": region})


def submit(tx: Tx, caller: Caller, spec: JobSpec) -> answers.Sweep:
    org_id = caller.require(Permission.RUN_JOBS)
    if spec.sweep is None:
        raise Invalid("sweep", Message("jobs.sweep_required"))
    grid = {name: list(map(as_text, values)) for name, values in spec.sweep.grid.items()}
    offers = _quote_trials(tx, org_id, spec)
    after = _admit(tx, caller, offers)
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


def find(tx: Tx, caller: Caller, sweep_id: str) -> Sweep:
    return _find(tx, caller.require(Permission.SEE_JOBS), sweep_id)


def get(tx: Tx, caller: Caller, sweep_id: str) -> answers.Sweep:
    return _view(tx, find(tx, caller, sweep_id))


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
        stopping.cancel(tx, job)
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
    status = {"state": state, "job_ids": list(states), "jobs_by_state": counts}
    money = {"cost_idr": cost_idr, "refunded_idr": refunded_idr}
    return answers.Sweep.model_validate(vars(sweep) | status | money)


def _quote_trials(tx: Tx, org_id: str, spec: JobSpec) -> list[Quote]:
    """One for each trial, in the grid's order."""
    quote_by_recipe: dict[str, Quote] = {}
    offers, fitted = [], []
    for trial in trials(spec):
        # Its name and its variables have no bearing on a job's terms.
        recipe = trial.spec.model_dump_json(include={"recipe"})
        if recipe not in quote_by_recipe:
            quote_by_recipe[recipe] = _quote(tx, org_id, trial)
        shared = quote_by_recipe[recipe]
        own = shared.spec.model_copy(update={"name": trial.spec.name, "env": trial.spec.env})
        offers.append(replace(shared, spec=own))
        fitted.append(trial._replace(spec=own))
    if problem := repeated(fitted):  # Only now are an exclusive job's GPUs known.
        raise Invalid("sweep.grid", problem)
    return offers


def _admit(tx: Tx, caller: Caller, offers: list[Quote]) -> list[Job]:
    """Lock the organisation, and return the jobs in the sweep's `after`."""
    # What is left to check depends only on a trial's price and on where its data is.
    spec_by_needs = {}
    for offer in offers:
        places = workloads.of(offer.spec).input_places().values()
        needs = offer.terms, offer.spec.region, *(place.volume for place in places)
        spec_by_needs[needs] = offer.spec
    after: list[Job] = []
    for spec in spec_by_needs.values():
        _, after = admission.admit(tx, caller, spec)
    return after


def _quote(tx: Tx, org_id: str, trial: Trial) -> Quote:
    try:
        return quote(tx, org_id, trial.spec)
    except Invalid as error:
        if not error.field.startswith("recipe"):
            raise
        problem = trial.refusal(error.field, error.problem)
        raise Invalid("sweep.grid", problem, code=error.code) from None
