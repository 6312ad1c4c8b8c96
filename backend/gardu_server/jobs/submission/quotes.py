"""Fills in what a spec leaves out, checks that the fleet could ever run it, and prices it."""

import math
from dataclasses import dataclass

from gardu.messages import Message
from gardu.models import Estimate
from gardu.protocol.agent import SLICE_MARK
from gardu.spec.job import JobSpec
from gardu_server.billing import cpu_prices, prices
from gardu_server.billing.metering import rules
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import feasibility, inventory
from gardu_server.fleet.topology import Shape
from gardu_server.identity import accounts, secrets
from gardu_server.jobs import earlier_jobs, workloads
from gardu_server.jobs.scheduling import calendar
from gardu_server.storage.volumes import service as volumes


@dataclass(frozen=True)
class Quote:
    spec: JobSpec  # With everything that was left out filled in.
    terms: rules.Terms
    estimate: Estimate
    volume_ids: list[str]
    price_idr: int  # For an hour of one GPU, or of the whole job if it has none.
    list_price_idr: int  # Likewise.
    mount_id: str | None


def quote(tx: Tx, org_id: str, spec: JobSpec, price_idr: int | None = None) -> Quote:
    """At today's price, unless one has been agreed."""
    if spec.resume_from or spec.outputs_from:
        spec = spec.model_copy(update={"region": earlier_jobs.region_for(tx, org_id, spec)})
    needs = volumes.needs_of(tx, org_id, spec, workloads.of(spec).input_places())
    if needs.ids:
        spec = spec.model_copy(update={"volumes": needs.volumes, "region": needs.region})
    if not spec.gpus_per_node:
        spec = _sized_without_gpus(spec)
        region, rate = spec.region, _priced_without_gpus(tx, org_id, spec, price_idr)
        shape = _shape(tx, org_id, spec.gpu_type, spec)
    elif spec.reservation:
        booked = calendar.named_by(tx, org_id, spec)
        shape = _shape(tx, org_id, booked.gpu_type, spec)
        feasibility.check_inside(tx, shape, booked.devices_by_node)
        region, rate = spec.region, prices.Rate(0, 0)
    else:
        shape = _shape(tx, org_id, spec.gpu_type, spec)
        region, rate = _priced(tx, org_id, spec, shape.gpu_type, may_choose=price_idr is None)
    shape = shape._replace(region=region)
    spec = _filled(tx, org_id, spec, shape)
    _require_secrets(tx, org_id, spec)
    price_idr = rate.price_idr if price_idr is None else price_idr
    terms = _terms(spec, price_idr)
    jobs = spec.sweep.jobs if spec.sweep else 1
    estimate = Estimate(
        gpu_type=shape.gpu_type,
        region=region,
        jobs=jobs,
        gpus=terms.gpus,
        price_idr_per_gpu_hour=terms.price_idr_per_gpu_hour,
        price_idr_per_hour=terms.idr_per_hour,
        cpus=None if terms.gpus else spec.nodes * (spec.millicpus or 0) / 1000,
        memory_mib=None if terms.gpus else spec.nodes * (spec.memory_mib or 0),
        max_cost_idr=terms.max_cost_idr and jobs * terms.max_cost_idr,
        hold_idr=rules.first_hold_idr(terms, tx.settings.hold_seconds),
    )
    list_price_idr = max(price_idr, rate.list_price_idr)
    mount_id = earlier_jobs.mount_for(tx, spec.resume_from, shape)
    return Quote(spec, terms, estimate, needs.ids, price_idr, list_price_idr, mount_id)


def _sized_without_gpus(spec: JobSpec) -> JobSpec:
    if workloads.of(spec).gpu_idle_seconds:
        raise Invalid("idle_timeout", Message("spec.needs_gpus"))
    if spec.recipe:  # An endpoint's model, which the spec itself does not check.
        raise Invalid("recipe.model", Message("spec.needs_gpus"))
    cpus = spec.cpus or 1.0
    return spec.model_copy(update={"cpus": cpus, "memory": spec.memory or f"{math.ceil(cpus)}GiB"})


def _priced_without_gpus(tx: Tx, org_id: str, spec: JobSpec, agreed_idr: int | None) -> prices.Rate:
    size = spec.nodes * (spec.millicpus or 0), spec.nodes * (spec.memory_mib or 0)
    own_idr = cpu_prices.idr_per_hour(cpu_prices.current(tx, org_id), *size)
    price_idr = own_idr if agreed_idr is None else agreed_idr
    if price_idr is None:
        raise Invalid("gpus_per_node", Message("jobs.no_cpu_price"))
    return prices.Rate(price_idr, cpu_prices.idr_per_hour(cpu_prices.current(tx), *size) or 0)


def _shape(tx: Tx, org_id: str, gpu_type: str | None, spec: JobSpec) -> Shape:
    is_whole = spec.exclusive and not spec.reservation
    gpus = None if is_whole and "gpus_per_node" not in spec.model_fields_set else spec.gpus_per_node
    traits = spec.region, spec.topology, spec.exclusive, spec.image is not None
    asks = spec.millicpus, spec.memory_mib
    wanted = feasibility.ShapeRequest(gpu_type, spec.nodes, gpus, *traits, *asks)
    try:
        shape = feasibility.check(tx, org_id, wanted)
    except Invalid as error:
        if error.field != "region" or not (spec.volumes or spec.resume_from or spec.outputs_from):
            raise
        problem = Message("jobs.data_stays_in_region", problem=error.problem, region=spec.region)
        raise Invalid("region", problem, code="wrong_region") from None
    if SLICE_MARK in shape.gpu_type and (shape.gpus_per_node > 1 or spec.exclusive):
        raise Invalid("exclusive" if spec.exclusive else "gpus_per_node", Message("jobs.one_slice"))
    return shape


def _priced(
    tx: Tx, org_id: str, spec: JobSpec, gpu_type: str, *, may_choose: bool
) -> tuple[str | None, prices.Rate]:
    """The price is fixed now, so where regions have their own, the region must be too."""
    by_region, region = prices.rates(tx, gpu_type, spec.tier, org_id), spec.region
    if may_choose and region is None and by_region.keys() - {None}:
        rates, reserved = {}, {}
        for candidate in inventory.regions(tx):
            there = spec.model_copy(update={"gpu_type": gpu_type, "region": candidate})
            rate = prices.rate_in(by_region, candidate)
            if rate and _fits(tx, org_id, there):
                rates[candidate] = rate
                if calendar.could_hold(tx, org_id, there):
                    reserved[candidate] = rate
        # What the organisation has paid for already is cheaper than any price.
        choices = reserved or rates
        if len(choices) < len(rates) or choices.keys() & by_region.keys():
            region = min(choices, key=lambda name: (choices[name], name))
    rate = prices.rate_in(by_region, region)
    if rate is None:
        raise Invalid("gpu_type", Message("jobs.no_price", gpu_type=gpu_type))
    return region, rate


def _fits(tx: Tx, org_id: str, spec: JobSpec) -> bool:
    try:
        _shape(tx, org_id, spec.gpu_type, spec)
    except Invalid:
        return False
    return True


def _filled(tx: Tx, org_id: str, spec: JobSpec, shape: Shape) -> JobSpec:
    project = accounts.project_name(tx, org_id, spec.project)
    longest_seconds = tx.settings.max_grace_seconds
    if spec.grace_period > longest_seconds and "grace_period" in spec.model_fields_set:
        raise Invalid("grace_period", Message("jobs.grace_too_long", seconds=longest_seconds))
    filled = {
        "region": shape.region,
        "gpu_type": shape.gpu_type,
        "gpus_per_node": shape.gpus_per_node,
        "project": project,
        "grace_period": min(spec.grace_period, longest_seconds),
    }
    return workloads.of(spec.model_copy(update=filled)).filled(tx, org_id)


def _require_secrets(tx: Tx, org_id: str, spec: JobSpec) -> None:
    for field, names in ("secrets", spec.secrets), ("registry_secret", [spec.registry_secret]):
        for name in secrets.missing(tx, org_id, [name for name in names if name]):
            raise Invalid(field, Message("jobs.unknown_secret", name=name))


def _terms(spec: JobSpec, price_idr: int) -> rules.Terms:
    gpus, grace_seconds = spec.nodes * spec.gpus_per_node, spec.grace_period
    gpu_idr, cpu_idr = (price_idr, 0) if gpus else (0, price_idr)
    terms = rules.Terms(gpus, gpu_idr, grace_seconds, spec.max_runtime, spec.max_cost_idr, cpu_idr)
    if terms.spent_limit:
        least_idr = terms.cost_idr(terms.shortest_seconds)
        problem = Message("jobs.max_cost_too_low", least_idr=least_idr, seconds=grace_seconds)
        raise Invalid("max_cost_idr", problem)
    return terms
