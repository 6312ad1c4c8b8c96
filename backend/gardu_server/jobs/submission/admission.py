"""Decides whether a spec can ever run here, and at what price."""

from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import select

from gardu.errors import FieldError, InputError
from gardu.models import Estimate
from gardu.money import format_idr
from gardu.protocol.agent import CPU_TYPE, SLICE_MARK
from gardu.spec import command, requirements
from gardu.spec.job import JobSpec
from gardu.spec.recipes import result_size
from gardu.spec.recipes.base import Recipe
from gardu.units import format_seconds
from gardu_server.billing import prices, wallets
from gardu_server.billing.metering import meters, rules, spending
from gardu_server.billing.quotas import service as quotas
from gardu_server.billing.quotas import shares
from gardu_server.core.errors import BudgetExceeded, InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.core.platform import Tx
from gardu_server.fleet import feasibility, inventory
from gardu_server.fleet.topology import Shape
from gardu_server.identity import accounts, secrets
from gardu_server.identity.permissions import Caller, Permission, lock_org, pin_org, scoped
from gardu_server.jobs import dependencies
from gardu_server.jobs.models import Attempt, Job
from gardu_server.jobs.planner import recipe_jobs
from gardu_server.jobs.reservations import calendar
from gardu_server.jobs.scheduling import queue
from gardu_server.storage import code
from gardu_server.storage.volumes import checkpoints, lookup

_NOTEBOOK_IDLE_SECONDS = 1800


@dataclass(frozen=True)
class Quote:
    spec: JobSpec  # With everything that was left out filled in.
    terms: rules.Terms
    estimate: Estimate
    volume_ids: list[str]
    list_price_idr: int
    mount_id: str | None


def quote(tx: Tx, org_id: str, spec: JobSpec, price_idr: int | None = None) -> Quote:
    """At today's price, unless one has been agreed."""
    spec = _beside_its_checkpoints(tx, org_id, spec)
    needs = lookup.needs_of(tx, org_id, spec)
    if needs.ids:
        spec = spec.model_copy(update={"volumes": needs.volumes, "region": needs.region})
    gpu_type = spec.gpu_type
    if spec.reservation:
        gpu_type = calendar.type_for_job(tx, org_id, spec.reservation, spec)
    shape = _shape(tx, gpu_type, spec)
    gpu_type = shape.gpu_type
    region, rate = spec.region, prices.Rate(0, 0)
    if not spec.reservation:
        region, rate = _priced(tx, org_id, spec, gpu_type, may_choose=price_idr is None)
    price_idr = rate.price_idr if price_idr is None else price_idr
    filled: dict[str, object] = {
        "region": region,
        "gpu_type": gpu_type,
        "gpus_per_node": shape.gpus_per_node,
        "project": accounts.project_name(tx, org_id, spec.project),
        "grace_period": _grace_seconds(spec, tx.settings.max_grace_seconds),
    }
    if spec.kind == "notebook":
        filled["idle_timeout"] = spec.idle_timeout or _NOTEBOOK_IDLE_SECONDS
    if spec.recipe:
        filled["recipe"] = _fitted(spec.recipe, shape)
    spec = spec.model_copy(update=filled)
    recipe_jobs.require_fit(tx, org_id, spec)
    result_bytes = spec.recipe.result_bytes(has_gpus=gpu_type != CPU_TYPE) if spec.recipe else 0
    if problem := result_size.excess(result_bytes, tx.settings.max_output_bytes):
        raise Invalid("recipe", problem, code="outputs_too_large")
    for field, names in ("secrets", spec.secrets), ("registry_secret", [spec.registry_secret]):
        for name in secrets.missing(tx, org_id, [name for name in names if name]):
            raise Invalid(field, f"there is no secret '{name}'; store it with 'gardu secret set'")
    gpus = spec.nodes * spec.gpus_per_node
    terms = rules.Terms(gpus, price_idr, spec.grace_period, spec.max_runtime, spec.max_cost_idr)
    if terms.spent_limit:
        raise Invalid(
            "max_cost_idr",
            f"must be at least {format_idr(terms.cost_idr(terms.shortest_seconds))} to pay for the "
            f"grace period of {format_seconds(spec.grace_period)}; raise it or shorten that",
        )
    jobs = spec.sweep.jobs if spec.sweep else 1
    estimate = Estimate(
        gpu_type=gpu_type,
        region=region,
        jobs=jobs,
        gpus=gpus,
        price_idr_per_gpu_hour=price_idr,
        price_idr_per_hour=gpus * price_idr,
        max_cost_idr=terms.max_cost_idr and jobs * terms.max_cost_idr,
        hold_idr=rules.first_hold_idr(terms, tx.settings.hold_seconds),
    )
    list_price_idr = max(price_idr, rate.list_price_idr)
    mount_id = _mount_to_resume_on(tx, spec.resume_from, shape._replace(region=region))
    return Quote(spec, terms, estimate, needs.ids, list_price_idr, mount_id)


def check(tx: Tx, org_id: str, spec: JobSpec, price_idr: int | None = None) -> Quote:
    """All that does not depend on the wallet or the quota."""
    offer = quote(tx, org_id, spec, price_idr)
    _check_meaning(spec)
    _check_code(tx, org_id, spec)
    return offer


def admit(
    tx: Tx, caller: Caller, spec: JobSpec, price_idr: int | None = None, *, locks: bool = True
) -> tuple[Quote, list[Job]]:
    """Check a job or a sweep, and take the lock. Return its terms and the jobs that it follows."""
    org_id = caller.require(Permission.RUN_JOBS)
    offer = check(tx, org_id, spec, price_idr)
    # Without these, a plain job needs no lock: placement checks its money and its GPUs again.
    is_tied = spec.after or spec.resume_from or offer.volume_ids
    limits = quotas.limits_of(tx, org_id)
    if locks or is_tied or limits.max_queued_jobs is not None:
        lock_org(tx, org_id)
        limits = quotas.limits_of(tx, org_id)
    else:
        pin_org(tx, org_id)
    after = dependencies.named(tx, org_id, spec.after, offer.estimate.jobs)
    _check_quota(tx, org_id, offer, limits)
    _check_money(tx, org_id, str(caller.member_id), offer)
    lookup.require_usable(tx, offer.spec, offer.volume_ids)
    return offer, after


def _beside_its_checkpoints(tx: Tx, org_id: str, spec: JobSpec) -> JobSpec:
    if spec.resume_from is None:
        return spec
    earlier = tx.scalar(scoped(Job, org_id).filter_by(id=spec.resume_from))
    if earlier is None or earlier.finished_at is None:
        problem = "has not ended yet" if earlier else "is not one of your jobs"
        raise Invalid("resume_from", f"{spec.resume_from} {problem}")
    ran = select(Attempt).filter_by(job_id=earlier.id).where(Attempt.started_at.is_not(None))
    last = tx.scalars(ran.order_by(Attempt.number.desc())).unique().first()
    region = checkpoints.region_of(tx, earlier.id)
    if last and not last.stores_checkpoints:
        region = inventory.region_of(tx, last.nodes[0].node_id)
    if region is None:
        raise Invalid("resume_from", f"{earlier.id} saved no checkpoints, or they have expired")
    if spec.region not in (None, region):
        message = f"its checkpoints are in {region} and never leave it; the job is in {spec.region}"
        raise Invalid("resume_from", message, code="wrong_region")
    return spec.model_copy(update={"region": region})


def _mount_to_resume_on(tx: Tx, resume_from: str | None, shape: Shape) -> str | None:
    """None also if too few nodes are known to have it: two pools may mount the same folder."""
    mount_id = tx.get_one(Job, resume_from).mount_id if resume_from else None
    if mount_id is None or not feasibility.could_hold(tx, shape._replace(mount_id=mount_id)):
        return None
    return mount_id


def _shape(tx: Tx, gpu_type: str | None, spec: JobSpec) -> Shape:
    is_whole = spec.exclusive and not spec.reservation
    gpus = None if is_whole and "gpus_per_node" not in spec.model_fields_set else spec.gpus_per_node
    traits = spec.region, spec.topology, spec.exclusive, spec.image is not None
    try:
        shape = feasibility.check(tx, feasibility.ShapeRequest(gpu_type, spec.nodes, gpus, *traits))
    except Invalid as error:
        if error.field != "region" or not (spec.volumes or spec.resume_from):
            raise
        message = f"{error.problem}, and the job's data never leaves {spec.region}"
        raise Invalid("region", message, code="wrong_region") from None
    if SLICE_MARK in shape.gpu_type and (shape.gpus_per_node > 1 or spec.exclusive):
        field = "exclusive" if spec.exclusive else "gpus_per_node"
        raise Invalid(
            field, "a job has one MIG slice of a shared GPU on each node; take whole GPUs"
        )
    return shape


def _priced(
    tx: Tx, org_id: str, spec: JobSpec, gpu_type: str, *, may_choose: bool
) -> tuple[str | None, prices.Rate]:
    """The price is fixed now, so where regions have their own, the region must be too."""
    by_region, region = prices.rates(tx, gpu_type, spec.tier, org_id), spec.region
    if may_choose and region is None and by_region.keys() - {None}:
        offers = []
        for candidate in inventory.regions(tx):
            with suppress(Invalid):
                _shape(tx, gpu_type, spec.model_copy(update={"region": candidate}))
                offers += (
                    [(rate, candidate)] if (rate := prices.rate_in(by_region, candidate)) else []
                )
        count = len(offers)
        # What the organisation has paid for already is cheaper than any price.
        wanted = spec.model_copy(update={"gpu_type": gpu_type})
        offers = [
            offer
            for offer in offers
            if calendar.could_hold(tx, org_id, wanted.model_copy(update={"region": offer[1]}))
        ] or offers
        if len(offers) < count or any(candidate in by_region for _, candidate in offers):
            region = min(offers)[1]
    if (rate := prices.rate_in(by_region, region)) is None:
        raise Invalid("gpu_type", f"{gpu_type} has no price yet; ask an admin to set one")
    return region, rate


def _fitted(recipe: Recipe, shape: Shape) -> Recipe:
    try:
        return recipe.fitted(shape.nodes, shape.gpus_per_node)
    except FieldError as error:
        raise Invalid(f"recipe.{error.field}", error.problem) from None


def _check_meaning(spec: JobSpec) -> None:
    """Not among the spec's own checks, which a stored spec goes through again."""
    try:
        command.require_one_meaning(spec.command)
    except InputError as error:
        raise Invalid("command", str(error)) from None
    try:
        requirements.require_readable(spec.requirements, has_code=bool(spec.code))
    except InputError as error:
        raise Invalid("requirements", str(error)) from None


def _check_code(tx: Tx, org_id: str, spec: JobSpec) -> None:
    if spec.inputs and not spec.code:
        raise Invalid("inputs", "are files in the code folder, so the job needs 'code'")
    for option, place in (spec.recipe.places() if spec.recipe else {}).items():
        if not (place.volume or spec.code):
            raise Invalid(f"recipe.{option}", f"'{place}' is in no volume, so the job needs 'code'")
    if spec.code:
        code.require(tx, org_id, spec.code)


def _check_quota(tx: Tx, org_id: str, offer: Quote, limits: quotas.Limits) -> None:
    gpus = offer.terms.gpus
    if limits.max_gpus is not None and gpus > limits.max_gpus:
        raise QuotaExceeded(
            f"The job needs {gpus} GPUs, and the quota max_gpus is {limits.max_gpus}. "
            "Use fewer, or ask an admin for more."
        )
    shares.require_room(tx, org_id, str(offer.spec.gpu_type), offer.spec.project, gpus)
    monthly = limits.max_gpu_seconds_per_month
    if monthly is not None and monthly < gpus * offer.terms.shortest_seconds:
        raise QuotaExceeded(
            f"The quota max_gpu_hours_per_month, {limits.max_gpu_hours_per_month:g}, would not "
            "cover even this job's grace period. Ask an admin for more."
        )
    most, jobs = limits.max_queued_jobs, offer.estimate.jobs
    if most is not None and queue.length(tx, org_id) + jobs > most:
        problem = "is used up" if jobs == 1 else f"has no room for {jobs} more"
        raise QuotaExceeded(
            f"The quota max_queued_jobs, {most}, {problem}. Wait for a job to start, or cancel one."
        )


def _check_money(tx: Tx, org_id: str, member_id: str, offer: Quote) -> None:
    hold_idr, available_idr = offer.estimate.hold_idr, wallets.available_for_new_idr(tx, org_id)
    budgets = spending.covering(tx, org_id, offer.spec.project, member_id)
    left_idr = meters.budgets_left_idr(tx, org_id, budgets)
    if min([available_idr, *left_idr.values()]) >= hold_idr or calendar.could_hold(
        tx, org_id, offer.spec
    ):
        return
    need = f"The job must hold {format_idr(hold_idr)} to start"
    way_out = "or set a lower max_runtime or max_cost_idr."
    if available_idr < hold_idr:
        raise InsufficientFunds(
            f"{need}, and the wallet has {format_idr(available_idr)} available. "
            f"Top it up, {way_out}"
        )
    budget = min(left_idr, key=left_idr.__getitem__)
    raise BudgetExceeded(
        f"{need}, and the budget for {spending.describe(budget)} has "
        f"{format_idr(left_idr[budget])} left this month. Have it raised, {way_out}"
    )


def _grace_seconds(spec: JobSpec, longest_seconds: int) -> int:
    if spec.grace_period > longest_seconds and "grace_period" in spec.model_fields_set:
        raise Invalid("grace_period", f"may be at most {longest_seconds}s here")
    return min(spec.grace_period, longest_seconds)
