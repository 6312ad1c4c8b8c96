"""`gardu plan` and `gardu buy-or-rent`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import ValidationError
from typer import Option

from gardu.cli import plan_views
from gardu.cli.common import connect, given_fields
from gardu.cli.output import AsJson, print_json
from gardu.client import saved_login
from gardu.client.customer import Client
from gardu.errors import ApiError, InputError, ServerUnreachable
from gardu.models import Plan
from gardu.terminal import tell

app = typer.Typer()
_Answer = TypeVar("_Answer")
Offline = Annotated[bool, Option("--offline", help="Do not ask the platform for its prices.")]
GpuType = Annotated[str | None, Option(help="The type of GPU, such as h200 or a100-80gb.")]
Price = Annotated[
    str | None, Option("--price", help="The price of a GPU-hour, in place of the platform's.")
]
Settings = Annotated[list[str] | None, Option("--set", help="Set any key, as KEY=VALUE.")]


@app.command()
def plan(
    context: typer.Context,
    model: Annotated[
        str | None, Option(help="A name, a Hugging Face id, a config.json, or a size such as 7B.")
    ] = None,
    task: Annotated[str | None, Option(help="pretrain (the default), finetune or serve.")] = None,
    method: Annotated[
        str | None, Option(help="How to fine-tune: full (the default), lora or qlora.")
    ] = None,
    tokens: Annotated[str | None, Option(help="Tokens to train on, such as 2e9 or 15T.")] = None,
    seq_len: Annotated[
        str | None, Option("--seq-len", "--context", help="Sequence length.")
    ] = None,
    global_batch: Annotated[str | None, Option(help="Sequences in a step.")] = None,
    concurrency: Annotated[str | None, Option(help="Requests to serve at once.")] = None,
    precision: Annotated[str | None, Option(help="bf16, fp8 or, for serving, int4.")] = None,
    engine: Annotated[str | None, Option(help="torch, deepspeed, megatron or nanotron.")] = None,
    gpu_type: GpuType = None,
    gpus: Annotated[str | None, Option(help="GPUs in all. By default, it searches.")] = None,
    gpus_per_node: Annotated[
        str | None, Option(help="GPUs on each node. By default, all that it has.")
    ] = None,
    layout: Annotated[str | None, Option(help="A layout to judge, such as dp=8,tp=4.")] = None,
    network: Annotated[str | None, Option(help="infiniband, roce or ethernet.")] = None,
    price_idr_per_gpu_hour: Price = None,
    goal: Annotated[str | None, Option(help="What to rank by: cheapest or fastest.")] = None,
    deadline: Annotated[str | None, Option(help="The longest it may take, such as 3d.")] = None,
    budget_idr: Annotated[
        str | None, Option("--budget", help="The most to pay with PPN, such as 50jt.")
    ] = None,
    data: Annotated[str | None, Option(help="The training data that --out is to name.")] = None,
    settings: Settings = None,
    request: Annotated[Path | None, Option(help="A JSON or YAML file of requests.")] = None,
    out: Annotated[Path | None, Option(help="Write the first option here, as a spec.")] = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Estimate the GPUs, layout, time and cost of a run. Needs no server."""
    from gardu.planner import request_files
    from gardu.planner.request import PlanRequest

    flags = given_fields(context, PlanRequest) | ({"layout": _layout(layout)} if layout else {})
    flags |= _assigned(settings)
    in_file = request_files.read(request) if request else {}
    if isinstance(in_file, list) and out:
        raise InputError("--out writes one spec, but the file holds a list of requests")
    beside = request.parent if request and "model" not in flags else Path()
    platform, answers = _Platform(offline), []
    for number, asked in enumerate(in_file if isinstance(in_file, list) else [in_file], 1):
        place = f"{request}: request {number}" if isinstance(in_file, list) else request
        with _explained(place):
            if not isinstance(asked, dict):
                raise InputError("is not a request; it needs a key such as 'model'")
            answers.append(_plan(request_files.with_local_model(asked | flags, beside), platform))
    if as_json:
        print_json(answers if isinstance(in_file, list) else answers[0])
    for number, answer in enumerate(() if as_json else answers):
        plan_views.show_plan(answer, is_first=number == 0)
    if out:
        plan_views.write_spec(answers[0], out)


@app.command()
def buy_or_rent(
    context: typer.Context,
    gpu_type: GpuType = None,
    gpus: Annotated[str | None, Option(help="How many GPUs.")] = None,
    utilisation_percent: Annotated[
        str | None, Option("--utilisation", help="Percent of hours that they work.")
    ] = None,
    rent_idr_per_gpu_hour: Price = None,
    purchase_idr_per_gpu: Annotated[
        str | None, Option("--purchase", help="The cost of one GPU, with its share of the server.")
    ] = None,
    settings: Settings = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Compare owning GPUs with renting them. Needs no server."""
    from gardu.planner import ownership

    asked = given_fields(context, ownership.BuyOrRentRequest) | _assigned(settings)
    with _explained(None):
        request = ownership.BuyOrRentRequest.model_validate(asked)
        answer = _Platform(offline).ask(lambda client: client.buy_or_rent(asked))
        answer = answer or ownership.compare(request)
    if as_json:
        print_json(answer)
    else:
        plan_views.show_comparison(answer)


class _Platform:
    """The one that the user is logged in to, for as long as it answers."""

    def __init__(self, is_offline: bool) -> None:
        self._client = None
        if not is_offline and (os.environ.get("GARDU_URL") or saved_login.load()):
            with suppress(InputError):
                self._client = connect(timeout_seconds=15)

    def ask(self, call: Callable[[Client], _Answer]) -> _Answer | None:
        try:
            return call(self._client) if self._client else None
        except (ServerUnreachable, ApiError) as error:
            if isinstance(error, ApiError) and error.status in (413, 422):
                raise InputError(error.detail) from None
            tell(f"Planning without the platform's prices: {error}")
            self._client = None
            return None


def _plan(asked: dict[str, Any], platform: _Platform) -> Plan:
    from gardu.planner import plans
    from gardu.planner.request import PlanRequest

    request = PlanRequest.model_validate(asked)
    return platform.ask(lambda client: client.plan(_as_typed(asked))) or plans.plan(request)


def _as_typed(asked: Mapping[str, Any]) -> dict[str, Any]:
    """JSON would write the 74.000 of a price as 74.0."""
    return {key: getattr(value, "text", value) for key, value in asked.items()}


@contextmanager
def _explained(place: object) -> Iterator[None]:
    from gardu.spec.fields import first_problem

    try:
        yield
    except (ValidationError, InputError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{place}: {problem}" if place else str(problem)) from None


def _assigned(settings: list[str] | None) -> dict[str, Any]:
    given = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set: {setting!r} has no value; write KEY=VALUE")
        given[key.strip().replace("-", "_")] = value
    return given


def _layout(text: str) -> dict[str, str]:
    """`dp=8,tp=4`, or `{dp: 8, tp: 4}` as the planner prints it."""
    words = text.translate(str.maketrans("""{}:=,;"'""", " " * 8)).split()
    if len(words) % 2 or len(set(words[::2])) < len(words) // 2:
        raise InputError(f"--layout: {text[:80]!r} is not a layout; write it like dp=8,tp=4")
    return dict(zip(words[::2], words[1::2], strict=True))
