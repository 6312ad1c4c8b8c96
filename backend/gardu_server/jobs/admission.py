"""Decides whether a spec can ever run here, and at what price."""

import difflib
from dataclasses import dataclass

from gardu.models import Estimate
from gardu.money import format_idr
from gardu.spec import JobSpec
from gardu.units import format_seconds
from gardu_server.accounts import service as accounts
from gardu_server.billing import prices, wallets
from gardu_server.core.errors import InsufficientFunds, Invalid, QuotaExceeded
from gardu_server.core.platform import Tx
from gardu_server.fleet import nodes
from gardu_server.jobs import queue
from gardu_server.metering import rules
from gardu_server.quotas import service as quotas
from gardu_server.storage import code

# In the spec, but beyond this server. Ignoring one would run something other than was asked.
_UNSUPPORTED = ("recipe", "image", "requirements", "secrets", "volumes", "after")


@dataclass(frozen=True)
class Quote:
    spec: JobSpec  # With everything that was left out filled in.
    terms: rules.Terms
    estimate: Estimate


def quote(tx: Tx, org_id: str, spec: JobSpec) -> Quote:
    for field in _UNSUPPORTED:
        if getattr(spec, field) not in (None, []):
            raise Invalid(field, "is not supported by this server; remove it", code="unsupported")
    if spec.tier != "on_demand":
        raise Invalid("tier", "this server sells only on_demand", code="unsupported")
    gpu_type = _fitting_type(spec, nodes.shapes(tx))
    price_idr = prices.price_of(tx, gpu_type)
    if price_idr is None:
        raise Invalid("gpu_type", f"{gpu_type} has no price yet; ask an admin to set one")
    filled = {
        "gpu_type": gpu_type,
        "project": accounts.project_name(tx, org_id, spec.project),
        "grace_period": _grace_seconds(spec, tx.settings.max_grace_seconds),
    }
    spec = spec.model_copy(update=filled)
    gpus = spec.nodes * spec.gpus_per_node
    terms = rules.Terms(gpus, price_idr, spec.grace_period, spec.max_runtime, spec.max_cost_idr)
    if terms.spent_limit:
        raise Invalid(
            "max_cost_idr",
            f"must be at least {format_idr(terms.cost_idr(terms.shortest_seconds))} to pay for the "
            f"grace period of {format_seconds(spec.grace_period)}; raise it or shorten that",
        )
    estimate = Estimate(
        gpu_type=gpu_type,
        gpus=gpus,
        price_idr_per_gpu_hour=price_idr,
        price_idr_per_hour=gpus * price_idr,
        max_cost_idr=terms.max_cost_idr,
        hold_idr=rules.first_hold_idr(terms, tx.settings.hold_seconds),
    )
    return Quote(spec, terms, estimate)


def check_code(tx: Tx, org_id: str, spec: JobSpec) -> None:
    if spec.inputs and not spec.code:
        raise Invalid("inputs", "are files in the code folder, so the job needs 'code'")
    if spec.code:
        code.require(tx, org_id, spec.code)


def check_account(tx: Tx, org_id: str, offer: Quote) -> None:
    """Refuse what the quota or the wallet rules out. The caller holds the organisation's lock."""
    limits, gpus = quotas.limits_of(tx, org_id), offer.terms.gpus
    if limits.max_gpus is not None and gpus > limits.max_gpus:
        raise QuotaExceeded(
            f"The job needs {gpus} GPUs, and the quota max_gpus is {limits.max_gpus}. "
            "Use fewer, or ask an admin for more."
        )
    monthly = limits.max_gpu_seconds_per_month
    if monthly is not None and monthly < gpus * offer.terms.shortest_seconds:
        raise QuotaExceeded(
            f"The quota max_gpu_hours_per_month, {limits.max_gpu_hours_per_month:g}, would not "
            "cover even this job's grace period. Ask an admin for more."
        )
    if limits.max_queued_jobs is not None and queue.length(tx, org_id) >= limits.max_queued_jobs:
        raise QuotaExceeded(
            f"The quota max_queued_jobs, {limits.max_queued_jobs}, is used up. "
            "Wait for a job to start, or cancel one."
        )
    available_idr = wallets.funds(tx, org_id).available_idr
    if available_idr < offer.estimate.hold_idr:
        raise InsufficientFunds(
            f"The job must hold {format_idr(offer.estimate.hold_idr)} to start, and the wallet has "
            f"{format_idr(available_idr)} available. Top it up, or set a lower max_runtime or "
            "max_cost_idr."
        )


def _grace_seconds(spec: JobSpec, longest_seconds: int) -> int:
    if spec.grace_period > longest_seconds and "grace_period" in spec.model_fields_set:
        raise Invalid("grace_period", f"may be at most {longest_seconds}s here")
    return min(spec.grace_period, longest_seconds)


def _fitting_type(spec: JobSpec, fleet: list[nodes.Shape]) -> str:
    types = sorted({shape.gpu_type for shape in fleet})
    if not types:
        raise _never_fits("gpu_type", "the fleet has no nodes yet; ask an admin")
    if spec.gpu_type is None and len(types) > 1:
        raise Invalid("gpu_type", f"is required, since the fleet has {', '.join(types)}")
    gpu_type = spec.gpu_type or types[0]
    if gpu_type not in types:
        near = difflib.get_close_matches(gpu_type, types, n=1)
        hint = f"did you mean '{near[0]}'?" if near else f"it has {', '.join(types)}"
        raise _never_fits("gpu_type", f"the fleet has no '{gpu_type}'; {hint}")
    fleet = [shape for shape in fleet if shape.gpu_type == gpu_type]
    regions = sorted({shape.region for shape in fleet})
    if spec.region not in (None, *regions):
        raise _never_fits("region", f"{gpu_type} is only in {', '.join(regions)}")
    fleet = [shape for shape in fleet if spec.region in (None, shape.region)]
    if (largest := max(shape.gpus for shape in fleet)) < spec.gpus_per_node:
        raise _never_fits("gpus_per_node", f"the largest {gpu_type} node has {largest}")
    most_nodes = max(
        sum(s.nodes for s in fleet if s.region == region and s.gpus >= spec.gpus_per_node)
        for region in regions
    )
    if most_nodes < spec.nodes:
        raise _never_fits(
            "nodes", f"no region has more than {most_nodes} with {spec.gpus_per_node} × {gpu_type}"
        )
    return gpu_type


def _never_fits(field: str, message: str) -> Invalid:
    return Invalid(field, message, code="unschedulable")
