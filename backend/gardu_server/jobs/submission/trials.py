"""Prices and admits each trial of a sweep as the job that it is."""

from dataclasses import replace

from gardu.models import Estimate
from gardu.spec.job import JobSpec, Trial, repeated, trials
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import workloads
from gardu_server.jobs.models import Job
from gardu_server.jobs.submission import admission
from gardu_server.jobs.submission.quotes import Quote, quote


def quote_each(tx: Tx, org_id: str, spec: JobSpec) -> list[Quote]:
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
    if problem := repeated(fitted):  # Whole nodes' GPUs were not known before.
        raise Invalid("sweep.grid", problem)
    return offers


def estimate(offers: list[Quote]) -> Estimate:
    """Where their data puts trials in regions with different prices, the dearest's rates."""
    dearest = max(offers, key=lambda offer: offer.terms.price_idr_per_gpu_hour).estimate
    limits_idr = [offer.terms.max_cost_idr or 0 for offer in offers]
    regions = {offer.estimate.region for offer in offers}
    whole = {
        "max_cost_idr": dearest.max_cost_idr and sum(limits_idr),
        "region": dearest.region if len(regions) == 1 else None,
    }
    return dearest.model_copy(update=whole)


def admit(tx: Tx, caller: Caller, offers: list[Quote]) -> list[Job]:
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
