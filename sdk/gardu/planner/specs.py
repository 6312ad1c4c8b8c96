"""An option as the job or the endpoint that runs it."""

import math
import re
from contextlib import suppress
from typing import Any

from gardu.models import PlanOption
from gardu.money import MAX_IDR
from gardu.planner.architecture import Architecture
from gardu.planner.hardware import GIB
from gardu.planner.request import PlanRequest
from gardu.planner.subjects import Subject
from gardu.planner.work import Work
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.model_options import DEBUG, read_model
from gardu.spec.recipes.shapes import KNOWN

OWN_MODEL, OWN_DATA, OWN_COMMAND = "./model", "train.jsonl", "torchrun train.py"
_LEAST_PAID_SECONDS = 600  # A limit must pay for the grace period, and for a slow start.


def of(request: PlanRequest, subject: Subject, option: PlanOption) -> dict[str, Any]:
    given = subject.name if isinstance(subject.name, str) else ""
    name = re.sub(r"[^a-z0-9.]+", "-", given.lower().split("/")[-1])[:40].strip("-.")
    name = name if name and " " not in given else "model"
    spec: dict[str, Any] = {
        "name": name if option.serving else f"{request.task}-{name}",
        "gpu_type": option.gpu_type,
        "region": option.region,
        "tier": None if request.tier == "on_demand" else request.tier,
        "nodes": option.nodes,
        "gpus_per_node": option.gpus_per_node,
    }
    if option.serving:
        spec |= _endpoint(request, subject, option)
    else:
        spec |= _limit(option) | (_recipe(request, subject, option) or _command(request, option))
    return {key: value for key, value in spec.items() if value is not None}


def can_load(request: PlanRequest, subject: Subject, option: PlanOption) -> bool:
    """The finetune recipe quantises the whole base on each GPU, and only then shards it."""
    if request.method != "qlora":
        return True
    return Work(subject.shape, 1, method="qlora").base_bytes <= option.usable_gib_per_gpu * GIB


def _weights(subject: Subject) -> str:
    with suppress(ValueError):
        return read_model(subject.source or OWN_MODEL)
    return OWN_MODEL


def _limit(option: PlanOption) -> dict[str, Any]:
    """The top of the range, so that a plan that was wrong stops and does not run on."""
    if not (option.cost_range_idr and option.price_idr_per_gpu_hour):
        return {}
    least_idr = option.price_idr_per_gpu_hour * option.gpus * _LEAST_PAID_SECONDS // 3600
    return {"max_cost_idr": min(max(option.cost_range_idr[1], least_idr, 1), MAX_IDR)}


def _recipe(request: PlanRequest, subject: Subject, option: PlanOption) -> dict[str, Any] | None:
    """None if no recipe can run it."""
    if not can_load(request, subject, option):
        return None
    options: dict[str, Any] = {"name": request.task}
    if request.task == "finetune" and request.engine in ("torch", "deepspeed"):
        model = _weights(subject)
        options |= {
            "model": model,
            "data": request.data or (None if model == DEBUG else OWN_DATA),
            "method": request.method,
            "lora_rank": None if request.method == "full" else request.lora_rank,
            "engine": "fsdp2" if request.engine == "torch" else request.engine,
            "offload": None if request.offload == "none" else request.offload,
            "max_seq_len": request.sequence_tokens,
        }
    elif request.engine == "torch" and not isinstance(subject.shape, Architecture):
        step_tokens = (option.global_batch or 1) * request.sequence_tokens
        shape = subject.shape.model_dump(exclude_defaults=True)
        options |= {
            "model": subject.name if KNOWN.get(str(subject.name)) == subject.shape else shape,
            "data": request.data,
            "seq_len": request.sequence_tokens,
            "steps": request.tokens and math.ceil(request.tokens / step_tokens),
        }
    else:
        return None
    options |= {"fp8": request.precision == "fp8" or None, "global_batch": option.global_batch}
    options = {key: value for key, value in options.items() if value is not None}
    options["layout"] = option.layout
    with suppress(ValueError):
        catalogue.read(options).fitted(option.nodes, option.gpus_per_node)
        return {"recipe": options}
    return None


def _command(request: PlanRequest, option: PlanOption) -> dict[str, Any]:
    facts = option.layout | {"seq_len": request.sequence_tokens}
    return {"command": OWN_COMMAND, "env": {k.upper(): str(int(v)) for k, v in facts.items()}}


def _endpoint(request: PlanRequest, subject: Subject, option: PlanOption) -> dict[str, Any]:
    replicas, tp, pp = (option.layout[key] for key in ("dp", "tp", "pp"))
    each = max(count for count in range(1, option.gpus_per_node + 1) if tp * pp % count == 0)
    in_flight = math.ceil(option.serving.concurrency / replicas) if option.serving else 1
    return {
        "nodes": tp * pp // each,
        "gpus_per_node": each,
        "model": _weights(subject),
        "engine": "transformers" if _weights(subject) == DEBUG else None,
        "max_model_len": request.sequence_tokens,
        "tp": tp if tp > 1 else None,
        "pp": pp if pp > 1 else None,
        "fp8": request.precision == "fp8" or None,
        "min_replicas": replicas,
        "max_in_flight": min(in_flight, 10_000),
    }
