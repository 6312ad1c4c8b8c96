"""The sentences of an answer."""

from gardu.models import PlanOption
from gardu.money import format_idr
from gardu.planner import layouts, specs
from gardu.planner.architecture import stack_of
from gardu.planner.hardware import CPU
from gardu.planner.market import INDICATIVE_IDR, INDICATIVE_TYPE, Market
from gardu.planner.quantities import in_words
from gardu.planner.request import PlanRequest
from gardu.planner.subjects import Subject
from gardu.units import format_seconds

_METHODS = {"full": "every weight of", "lora": "a LoRA adapter on", "qlora": "a QLoRA adapter on"}


def understood(request: PlanRequest, subject: Subject) -> str:
    model = f"{subject.name} ({in_words(subject.shape.parameters)} parameters)"
    length, precision = f"{request.sequence_tokens:,}", request.precision.upper()
    if request.task == "serve":
        count = request.concurrency
        many = f", for {count:,} request{'s' * (count > 1)} at once" if count else ""
        return f"Serve {model} in {precision}, with a context of {length} tokens{many}."
    text = f"Fine-tune {_METHODS[request.method]}" if request.task == "finetune" else "Pretrain"
    text += f" {model}"
    if tokens := request.tokens:
        text += f" on {in_words(tokens)} tokens" + f" ({tokens:,})" * (tokens >= 10**6)
    text += f", in sequences of {length}, in {precision} with {request.engine}"
    text += f", within {format_seconds(request.deadline)}" if request.deadline else ""
    text += f", for at most {format_idr(request.budget_idr)} with PPN" if request.budget_idr else ""
    return f"{text}."


def set_up(option: PlanOption) -> str:
    return f"{option.gpus:,} × {option.gpu_type}"


def layout(values: dict[str, int | bool]) -> str:
    """As it is written in a spec."""
    return "{" + ", ".join(f"{key}: {str(value).lower()}" for key, value in values.items()) + "}"


def shortage(option: PlanOption) -> str:
    name, size_gib = max(option.memory, key=lambda item: item[1])
    what = {
        "kv_cache": "the KV cache",
        "optimizer": "optimizer state",
        "recurrent_state": "recurrent state",
    }.get(name, name)
    return (
        f"each of {set_up(option)} would need {option.memory_gib_per_gpu:,.1f} GiB, "
        f"{size_gib:,.1f} of them for {what}, and has {option.usable_gib_per_gpu:,.1f}"
    )


def remedy(request: PlanRequest) -> str:
    if request.task == "serve":
        fewer_bits = "fewer bits (precision), " * (request.precision != "int4")
        return f"It would need less with {fewer_bits}a shorter seq_len or a lower concurrency."
    leaner = {"full": "method: lora or qlora, or ", "lora": "method: qlora, or "}
    method = leaner.get(request.method, "") if request.task == "finetune" else ""
    return f"It would need less with {method}a shorter seq_len."


def notes(request: PlanRequest, subject: Subject, market: Market, best: PlanOption) -> list[str]:
    found = list(subject.notes)
    is_own_price = request.price_idr_per_gpu_hour is not None
    if request.typed_m:
        found.append("M is read as million (juta). For miliar, write B.")
    if best.price_idr_per_gpu_hour is None:
        found.append(f"There is no {request.tier} price for {best.gpu_type}; give one for Rupiah.")
    elif market.is_indicative(best.gpu_type, request.tier) and not is_own_price:
        price = f"{format_idr(INDICATIVE_IDR)} for an {INDICATIVE_TYPE}"
        why = ", with PPN at 11%; no platform was asked" if market.stocks is None else ""
        found.append(f"{price} is an indicative price{why}.")
    if market.stocks is not None and best.availability in ("never", "over_quota"):
        where = "this platform" if best.availability == "never" else "your quota"
        found.append(f"{set_up(best)} is beyond {where}.")
    if best.fits and layouts.is_tight(best):
        found.append("It fits with under 10% to spare, which is within the estimate's error.")
    if best.gpu_type == CPU:
        found.append("Speeds on cpu slots are rough: cores differ severalfold.")
    if request.tier == "spot":
        found.append("The hours leave out the time that a spot job waits after a preemption.")
    if request.precision == "int4":
        found.append("At 4 bits, the endpoint needs a model that has been quantised already.")
    if best.spec.get("command") == specs.OWN_COMMAND:
        found.append("No recipe runs this, so the spec passes the layout to a script of your own.")
    if not specs.can_load(request, subject, best):
        found.append("The finetune recipe loads the whole 4-bit base on each GPU, too much here.")
    if request.method == "qlora" and subject.shape.experts:
        found.append("QLoRA leaves the experts in BF16, so it saves little over LoRA.")
    if request.task != "serve" and any(layer.state_bytes for layer in stack_of(subject.shape)):
        found.append(
            "Its recurrent layers are taken to keep as many activations as attention does."
        )
    if request.task == "finetune":
        found.append("Each row is taken to fill a sequence; short rows run slower for each token.")
    return found
