"""Checks a quoted job against its organisation's quota and money, and puts it in the queue."""

from collections.abc import Sequence

from gardu.errors import InputError
from gardu.messages import Message, message_of
from gardu.spec import command, requirements
from gardu.spec.job import JobSpec
from gardu_server.billing import quotas, wallets
from gardu_server.billing.metering import meters, spending
from gardu_server.core.errors import BudgetExceeded, InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.core.ids import new_id
from gardu_server.core.platform import Tx
from gardu_server.fleet.topology import quota_millicpus
from gardu_server.identity.permissions import Caller, Permission, lock_org, pin_org
from gardu_server.jobs import dependencies, earlier_jobs, states, workloads
from gardu_server.jobs.models import Job
from gardu_server.jobs.scheduling import calendar, queue
from gardu_server.jobs.submission.quotes import Quote, quote
from gardu_server.storage import code
from gardu_server.storage.volumes import billing as storage_billing
from gardu_server.storage.volumes import service as volumes


def check(tx: Tx, org_id: str, spec: JobSpec, price_idr: int | None = None) -> Quote:
    """Everything that does not depend on the wallet or the quota."""
    offer = _quote_valid(tx, org_id, spec, price_idr)
    _check_code(tx, org_id, spec)
    return offer


def _quote_valid(tx: Tx, org_id: str, spec: JobSpec, price_idr: int | None) -> Quote:
    offer = quote(tx, org_id, spec, price_idr)
    try:
        command.require_one_meaning(spec.command)
    except InputError as error:
        raise Invalid("command", message_of(error)) from None
    try:
        requirements.require_readable(spec.requirements, has_code=bool(spec.code))
    except InputError as error:
        raise Invalid("requirements", message_of(error)) from None
    return offer


def admit(
    tx: Tx, caller: Caller, spec: JobSpec, price_idr: int | None = None, *, locks: bool = True
) -> tuple[Quote, list[Job]]:
    """Check a job or a sweep, and lock its organisation. Also returns the jobs it waits for."""
    org_id = caller.require(Permission.RUN_JOBS)
    offer = _quote_valid(tx, org_id, spec, price_idr)
    # Without these, a plain job needs no lock: placement checks its money and its GPUs again.
    is_tied = spec.waits_for or spec.resume_from or offer.volume_ids
    caps = quotas.caps_of(tx, org_id)
    if locks or is_tied or caps.limits.max_queued_jobs is not None:
        lock_org(tx, org_id)
        caps = quotas.caps_of(tx, org_id)
    else:
        pin_org(tx, org_id)
    # Only now can nobody delete them before the job is written.
    _check_code(tx, org_id, spec)
    earlier_jobs.region_for(tx, org_id, spec)
    after = dependencies.named(tx, org_id, spec.waits_for, offer.estimate.jobs)
    _check_quota(tx, org_id, offer, caps)
    _check_money(tx, org_id, str(caller.member_id), offer, caps)
    volumes.require_usable(tx, caller, offer.spec, offer.volume_ids)
    return offer, after


def enqueue(tx: Tx, caller: Caller, offer: Quote, after: Sequence[Job], **columns: object) -> Job:
    """`columns` are those that tie the job to a sweep, a schedule or an endpoint."""
    spec = offer.spec
    job = Job(
        id=new_id("job"),
        org_id=caller.org_id,
        member_id=caller.member_id,
        stored_spec=spec.model_dump(exclude={"sweep"}),
        created_at=tx.now,
        waiting_since=tx.now,
        gpu_type=spec.gpu_type,
        region=spec.region,
        nodes=spec.nodes,
        gpus_per_node=spec.gpus_per_node,
        millicpus=spec.millicpus,
        memory_mib=spec.memory_mib,
        topology=spec.topology,
        is_exclusive=spec.exclusive,
        needs_image=spec.image is not None,
        mount_id=offer.mount_id,
        volume_ids=" ".join(offer.volume_ids),
        tier=spec.tier,
        priority=spec.priority,
        reservation_id=spec.reservation,
        price_idr_per_gpu_hour=offer.terms.price_idr_per_gpu_hour,
        list_price_idr_per_gpu_hour=offer.list_price_idr if spec.gpus_per_node else 0,
        cpu_idr_per_hour=offer.terms.cpu_idr_per_hour,
        list_cpu_idr_per_hour=0 if spec.gpus_per_node else offer.list_price_idr,
        grace_seconds=offer.terms.grace_seconds,
        runtime_left_seconds=spec.max_runtime,
        cost_left_idr=spec.max_cost_idr,
        event_count=0,
        attempt_count=0,
        **columns,
    )
    states.move(tx, job, "queued", "submitted", Message("jobs.submitted"))
    tx.add(job)
    # The same outcome whether the earlier job failed just before this submit or just after.
    failed = [earlier for earlier in after if earlier.state in ("failed", "cancelled")]
    if failed:
        states.move(tx, job, "failed", *dependencies.failure(failed[0]), is_reason=True)
    elif any(earlier.state != "succeeded" for earlier in after):
        dependencies.add(tx, job, after)
    elif after and (failure := earlier_jobs.settle(tx, job)):  # One may have ended since the quote.
        states.move(tx, job, "failed", *failure, is_reason=True)
    return job


def _check_code(tx: Tx, org_id: str, spec: JobSpec) -> None:
    if spec.code:
        code.require(tx, org_id, spec.code)
        return
    if spec.inputs:
        raise Invalid("inputs", Message("jobs.inputs_need_code"))
    for field, place in workloads.of(spec).input_places().items():
        if not place.volume:
            raise Invalid(field, Message("jobs.place_needs_code", place=str(place)))


def _check_quota(tx: Tx, org_id: str, offer: Quote, caps: quotas.Caps) -> None:
    gpus, limits = offer.terms.gpus, caps.limits
    if limits.max_gpus is not None and gpus > limits.max_gpus:
        raise QuotaExceeded(Message("jobs.over_max_gpus", gpus=gpus, most=limits.max_gpus))
    spec = offer.spec
    limits.require_cpus(tx, quota_millicpus(gpus, spec.nodes, spec.millicpus, spec.memory_mib))
    if caps.has_shares:
        quotas.require_share(tx, org_id, offer.estimate.gpu_type, offer.spec.project, gpus)
    monthly = limits.max_gpu_seconds_per_month
    if monthly is not None and monthly < gpus * offer.terms.shortest_seconds:
        hours = limits.max_gpu_hours_per_month
        raise QuotaExceeded(Message("jobs.over_monthly_hours", hours=hours))
    most, jobs = limits.max_queued_jobs, offer.estimate.jobs
    if most is not None and queue.length(tx, org_id) + jobs > most:
        if jobs == 1:
            raise QuotaExceeded(Message("jobs.queue_full", most=most))
        raise QuotaExceeded(Message("jobs.queue_too_full", most=most, jobs=jobs))


def _check_money(tx: Tx, org_id: str, member_id: str, offer: Quote, caps: quotas.Caps) -> None:
    funds = wallets.funds_for_new(tx, org_id)
    hold_idr, available_idr = offer.estimate.hold_idr, funds.available_idr
    project = offer.spec.project
    budgets = spending.covering(tx, org_id, project, member_id) if caps.has_hard_stops else []
    left_idr = meters.budgets_left_idr(tx, org_id, budgets)
    can_pay = min([available_idr, *left_idr.values()]) >= hold_idr
    if can_pay or calendar.could_hold(tx, org_id, offer.spec):
        _check_storage(tx, org_id, offer, funds)
        return
    if available_idr < hold_idr:
        raise InsufficientFunds(
            Message("jobs.hold_over_wallet", hold_idr=hold_idr, available_idr=available_idr)
        )
    budget = min(left_idr, key=left_idr.__getitem__)
    scope, left = spending.describe(budget), left_idr[budget]
    raise BudgetExceeded(
        Message("jobs.hold_over_budget", hold_idr=hold_idr, scope=scope, left_idr=left)
    )


def _check_storage(tx: Tx, org_id: str, offer: Quote, funds: wallets.Funds) -> None:
    """An organisation that pays its way may go past its allowances, and costs no query here."""
    is_paying = funds.available_idr > 0 and not funds.owes_for_storage
    if is_paying and tx.settings.storage_price_idr_per_gb_month:
        return
    if not workloads.of(offer.spec).serves_requests:  # An endpoint must replace a lost replica.
        storage_billing.require_room(tx, org_id, {"outputs": 0, "checkpoints": 0})
