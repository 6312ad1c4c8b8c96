"""Answers a request: searches each offer, ranks what fits, and explains what does not."""

import math
from collections.abc import Callable
from itertools import islice

from gardu.errors import FieldError
from gardu.messages import Language, Message, sentences
from gardu.models import Plan, PlanOption
from gardu.planner import layouts, specs, subjects, wording
from gardu.planner.hardware import GPUS, usual_cluster
from gardu.planner.market import INDICATIVE_TYPE, Market, Offer, offers_for
from gardu.planner.request import MAX_GPUS, PlanRequest
from gardu.planner.search import Search, ServingSearch, TrainingSearch, counts
from gardu.planner.work import Sizes

_WORTHWHILE_EFFICIENCY = 0.8
_BEYOND = "never", "over_quota"


def plan(
    request: PlanRequest,
    market: Market | None = None,
    fetch_config: subjects.FetchConfig | None = None,
    language: Language = "en",
) -> Plan:
    market = market or Market()
    subject = subjects.resolve(request.model, fetch_config)
    search = (ServingSearch if request.task == "serve" else TrainingSearch)(request, subject.shape)
    offers = offers_for(request, market)
    if request.budget_idr and offers[0].price_idr is None:
        raise FieldError("price_idr_per_gpu_hour", Message("planner.price_required"))
    options = _options(request, search, offers)
    answer = Plan(
        understood=wording.understood(request, subject).render(language),
        parameters=subject.shape.parameters,
        active_parameters=Sizes(subject.shape).active_parameters,
        options=options,
    )
    if any(option.fits for option in options):
        reason = _rank(answer, request)
    else:
        reason = _explain(answer, request, search, offers)
    for option in (*answer.options, *filter(None, [answer.smallest])):
        option.spec = specs.of(request, subject, option)
    best = answer.options[0]
    notes = [] if reason else _risks(request, best)
    notes += wording.notes(request, subject, market, best)
    answer.reason = reason.render(language) if reason else None
    answer.notes = [note.render(language) for note in notes]
    return answer


def _options(request: PlanRequest, search: Search, offers: list[Offer]) -> list[PlanOption]:
    if request.layout:
        return [search.judged(request.layout, offer) for offer in offers]
    if gpus := request.gpus:
        return [found for offer in offers for found in search.fitting(gpus, offer, request.limit)]
    options = []
    for offer in offers:
        sweep = list(search.sweep(offer, _most_gpus(request, offer)))
        for option in sweep if request.task != "serve" else ():
            best_rate = max(other.tokens_per_s_per_gpu for other in sweep)
            option.scaling_efficiency = option.tokens_per_s_per_gpu / best_rate
        options += sweep
    return options


def _most_gpus(request: PlanRequest, offer: Offer) -> int:
    """Where a quota leaves nothing to rent, the answer shows what is beyond it."""
    if offer.stock is None:
        return request.max_gpus
    most_gpus = min(request.max_gpus, offer.stock.nodes * offer.cluster.gpus_per_node)
    allowed = min(most_gpus, offer.market.quota_gpus or most_gpus)
    return allowed if counts(offer, allowed) else most_gpus


def _cost(option: PlanOption) -> tuple[float, float]:
    """In GPUs where there is no price; a server is paid for by the hour, whatever it does."""
    price_idr = 1 if option.price_idr_per_gpu_hour is None else option.price_idr_per_gpu_hour
    gpu_time = (
        option.gpus if option.serving else option.gpu_hours or 1 / option.tokens_per_s_per_gpu
    )
    return price_idr * gpu_time, _time(option)[0]


def _time(option: PlanOption) -> tuple[float, float]:
    return option.hours or 1 / option.tokens_per_s, option.price_idr_per_gpu_hour or 0


def _rank(answer: Plan, request: PlanRequest) -> Message | None:
    """Put the best option first. If none meets the deadline and the budget, return why."""

    def is_in_time(option: PlanOption) -> bool:
        return (option.hours or 0) * 3600 <= (request.deadline or math.inf)

    def is_in_budget(option: PlanOption) -> bool:
        return (option.cost_with_ppn_idr or 0) <= (request.budget_idr or math.inf)

    def order(by: Callable[[PlanOption], tuple[float, float]]) -> list[PlanOption]:
        return sorted(
            answer.options,
            key=lambda o: (not o.fits, o.availability in _BEYOND, layouts.is_tight(o), by(o)),
        )

    cheapest, fastest = order(_cost)[0], order(_time)[0]
    is_for_speed = request.goal == "fastest" if request.goal else bool(request.budget_idr)
    is_for_speed &= bool(request.goal) or not request.deadline
    ranked = order(_time if is_for_speed else _cost)
    within = [o for o in ranked if o.fits and is_in_time(o) and is_in_budget(o)]
    if not request.layout:
        cheapest.best_for.append("cheapest")
        fastest.best_for.append("fastest")
    reason = None
    if within:
        within[0].best_for += ["deadline"] if request.deadline else []
        within[0].best_for += ["budget"] if request.budget_idr else []
    else:
        reason = _missed(request, cheapest, fastest)
        within = [cheapest if is_in_time(fastest) else fastest]
    first_ids = set(map(id, within))
    answer.options = within + [option for option in ranked if id(option) not in first_ids]
    best = answer.options[0]
    alike = [o for o in ranked if (o.gpu_type, o.region) == (best.gpu_type, best.region)]
    paying = [o.gpus for o in alike if (o.scaling_efficiency or 0) >= _WORTHWHILE_EFFICIENCY]
    if paying and max(paying) < max(option.gpus for option in alike):
        answer.stops_paying_above_gpus = max(paying)
    return reason


def _risks(request: PlanRequest, option: PlanOption) -> list[Message]:
    found = []
    if request.deadline and option.hours_range and option.hours_range[1] * 3600 > request.deadline:
        found.append(Message("planner.may_miss_deadline"))
    if request.budget_idr and option.cost_range_idr and option.cost_idr:
        most_idr = (option.cost_with_ppn_idr or 0) * option.cost_range_idr[1] / option.cost_idr
        if most_idr > request.budget_idr:
            found.append(Message("planner.may_pass_budget"))
    return found


def _missed(request: PlanRequest, cheapest: PlanOption, fastest: PlanOption) -> Message:
    too_slow = Message("planner.fastest_takes", set_up=wording.set_up(fastest), hours=fastest.hours)
    too_dear = Message(
        "planner.cheapest_costs",
        set_up=wording.set_up(cheapest),
        cost_idr=cheapest.cost_with_ppn_idr or 0,
    )
    if request.deadline and request.budget_idr:
        return sentences(Message("planner.misses_both"), too_slow, too_dear)
    if request.deadline:
        return sentences(Message("planner.misses_deadline"), too_slow)
    return sentences(Message("planner.misses_budget"), too_dear)


def _explain(answer: Plan, request: PlanRequest, search: Search, offers: list[Offer]) -> Message:
    """Nothing fits: say what comes nearest, and what would hold it."""
    nearest = answer.options or list(filter(None, (_nearest(request, search, o) for o in offers)))
    if not nearest:
        if request.gpus:
            key = "concurrency" if request.task == "serve" else "global_batch"
            raise FieldError("gpus", Message("planner.uneven_gpus", gpus=request.gpus, key=key))
        if any(counts(offer, _most_gpus(request, offer)) for offer in offers):
            raise FieldError("global_batch", Message("planner.uneven_batch"))
        raise FieldError("max_gpus", Message("planner.less_than_a_node"))
    best = min(nearest, key=lambda option: option.memory_gib_per_gpu / option.usable_gib_per_gpu)
    answer.options = [best]
    case = "given_layout" if request.layout else "any_layout"
    no_fit = Message(f"planner.no_fit_{case}", shortage=wording.shortage(best))
    for offer in offers:
        if request.layout and best.gpu_type == offer.cluster.gpu.name:
            for other in search.fitting(best.gpus, offer, 1):
                layout = wording.layout(other.layout)
                return sentences(no_fit, Message("planner.other_layout_fits", layout=layout))
    answer.smallest = smallest = _smallest(search, offers)
    holder = Message("planner.nothing_holds", most=MAX_GPUS)
    if smallest:
        layout = wording.layout(smallest.layout)
        holder = Message("planner.smallest", set_up=wording.set_up(smallest), layout=layout)
    return sentences(no_fit, holder, wording.remedy(request))


def _nearest(request: PlanRequest, search: Search, offer: Offer) -> PlanOption | None:
    tried = [request.gpus] if request.gpus else counts(offer, _most_gpus(request, offer))[::-1]
    return next(filter(None, (search.leanest(gpus, offer) for gpus in tried)), None)


def _smallest(search: Search, offers: list[Offer]) -> PlanOption | None:
    """Of the GPUs that were asked about, or failing that of the usual large one."""
    market, large = offers[0].market, GPUS[INDICATIVE_TYPE]
    price_idr = market.price_idr(large.name, "on_demand", None)
    for choice in offers, [Offer(usual_cluster(large, large.per_node), price_idr, None, market)]:
        found = [first for offer in choice for first in islice(search.sweep(offer, MAX_GPUS), 1)]
        if found:
            return min(found, key=lambda option: option.gpus)
    return None
