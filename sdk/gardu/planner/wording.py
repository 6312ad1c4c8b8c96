"""The sentences of an answer."""

from gardu.messages import Message, verbatim
from gardu.models import PlanOption
from gardu.planner import layouts, specs
from gardu.planner.architecture import stack_of
from gardu.planner.hardware import CPU
from gardu.planner.market import INDICATIVE_IDR, INDICATIVE_TYPE, Market
from gardu.planner.quantities import in_words
from gardu.planner.request import PlanRequest
from gardu.planner.subjects import Subject


def understood(request: PlanRequest, subject: Subject) -> Message:
    """The request, said back in one sentence."""
    model = Message("planner.model", name=subject.name, size=in_words(subject.shape.parameters))
    length, precision = request.sequence_tokens, request.precision.upper()
    if request.task == "serve" and request.concurrency:
        return Message(
            "planner.serve_at_once",
            model=model,
            precision=precision,
            length=length,
            count=request.concurrency,
        )
    if request.task == "serve":
        return Message("planner.serve", model=model, precision=precision, length=length)
    work = model
    if request.tokens and request.tokens >= 10**6:
        work = Message(
            "planner.on_many_tokens",
            model=model,
            about=in_words(request.tokens),
            tokens=request.tokens,
        )
    elif request.tokens:
        work = Message("planner.on_tokens", model=model, tokens=request.tokens)
    terms = [verbatim(request.engine)]
    if request.deadline:
        terms.append(Message("planner.within_deadline", seconds=request.deadline))
    if request.budget_idr:
        terms.append(Message("planner.within_budget", budget_idr=request.budget_idr))
    method = request.method if request.task == "finetune" else "pretrain"
    return Message(
        f"planner.train_{method}", work=work, length=length, precision=precision, terms=terms
    )


def set_up(option: PlanOption) -> Message:
    return Message("planner.set_up", gpus=option.gpus, gpu_type=option.gpu_type)


def layout(values: dict[str, int | bool]) -> str:
    """As it is written in a spec."""
    return "{" + ", ".join(f"{key}: {str(value).lower()}" for key, value in values.items()) + "}"


def shortage(option: PlanOption) -> Message:
    name, size_gib = max(option.memory, key=lambda item: item[1])
    return Message(
        "planner.shortage",
        set_up=set_up(option),
        needed_gib=option.memory_gib_per_gpu,
        part_gib=size_gib,
        part=Message(f"planner.memory_{name}"),
        usable_gib=option.usable_gib_per_gpu,
    )


def remedy(request: PlanRequest) -> Message:
    if request.task == "serve":
        case = "serve_int4" if request.precision == "int4" else "serve"
    else:
        can_adapt = request.task == "finetune" and request.method != "qlora"
        case = request.method if can_adapt else "seq_len"
    return Message(f"planner.remedy_{case}")


def notes(
    request: PlanRequest, subject: Subject, market: Market, best: PlanOption
) -> list[Message]:
    found = list(subject.notes)
    is_own_price = request.price_idr_per_gpu_hour is not None
    if request.typed_m:
        found.append(Message("planner.m_is_million"))
    if best.price_idr_per_gpu_hour is None:
        found.append(Message("planner.no_price", tier=request.tier, gpu_type=best.gpu_type))
    elif market.is_indicative(best.gpu_type, request.tier) and not is_own_price:
        case = "offline" if market.stocks is None else "here"
        found.append(
            Message(
                f"planner.indicative_{case}", price_idr=INDICATIVE_IDR, gpu_type=INDICATIVE_TYPE
            )
        )
    if best.availability == "never":
        found.append(Message("planner.beyond_platform", set_up=set_up(best)))
    if best.availability == "over_quota":
        found.append(Message("planner.beyond_quota", set_up=set_up(best)))
    if best.fits and layouts.is_tight(best):
        found.append(Message("planner.tight_fit"))
    if best.gpu_type == CPU:
        found.append(Message("planner.cpu_speeds"))
    if request.tier == "spot":
        found.append(Message("planner.spot_waits"))
    if request.precision == "int4":
        found.append(Message("planner.needs_quantised_model"))
    if best.spec.get("command") == specs.OWN_COMMAND:
        found.append(Message("planner.own_script"))
    if not specs.can_load(request, subject, best):
        found.append(Message("planner.base_too_large"))
    if request.method == "qlora" and subject.shape.experts:
        found.append(Message("planner.qlora_experts"))
    if request.task != "serve" and any(layer.state_bytes for layer in stack_of(subject.shape)):
        found.append(Message("planner.recurrent_activations"))
    if request.task == "finetune":
        found.append(Message("planner.full_rows"))
    return found
