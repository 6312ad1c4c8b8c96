"""`gardu deploy`, `gardu endpoint`, and the shared models."""

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gardu.cli import common, views
from gardu.cli.common import DryRun, Env, GpuType, OnlyPrice, Until, connect
from gardu.cli.output import AsJson, show, show_list, show_rows
from gardu.cli.run import show_spec, variables_of, with_code
from gardu.client.customer import Client
from gardu.errors import ApiError, GarduError
from gardu.models import Endpoint, Estimate, SharedModel
from gardu.money import format_idr
from gardu.parsing import parse_idr
from gardu.terminal import local_time, tell

if TYPE_CHECKING:
    from gardu.spec.endpoint import EndpointSpec

top = typer.Typer()
app = typer.Typer(no_args_is_help=True, help="Models behind OpenAI's API, and HTTP services.")
admin = typer.Typer(no_args_is_help=True, help="Models that every customer can use, by the token.")
top.add_typer(app, name="endpoint")

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_OF_THE_PRICE = {"nodes", "gpus_per_node", "gpu_type", "region", "tier", "exclusive", "image"}
_OF_THE_PRICE |= {"cpus", "memory"}
_NO_DOMAIN = "the operator has not set GARDU_APP_DOMAIN"
Name = Annotated[str, Argument(help="The endpoint's name.")]


@top.command()
def deploy(
    model: Annotated[
        str,
        Argument(
            help="A Hugging Face id, a job's id, JOB.checkpoints, VOLUME:/FOLDER, ./FOLDER or a "
            "spec."
        ),
    ],
    name: Annotated[str | None, Option(help="Its name. By default, the model's.")] = None,
    min_replicas: Annotated[int | None, Option(help="The fewest replicas; may be 0.")] = None,
    max_replicas: Annotated[int | None, Option(help="The most replicas that run at once.")] = None,
    nodes: Annotated[int | None, Option(help="Nodes for each replica.")] = None,
    gpus: common.GpusPerNode = None,
    gpu_type: GpuType = None,
    cpus: common.Cpus = None,
    memory: common.Memory = None,
    task: Annotated[str | None, Option(help="What the model does: generate or embed.")] = None,
    secret: Annotated[
        list[str] | None, Option(help="A secret to give it, such as HF_TOKEN. Repeatable.")
    ] = None,
    env: Env = None,
    detach: Annotated[bool, Option("--detach", "-d", help="Do not wait for it.")] = False,
    dry_run: DryRun = False,
    estimate: OnlyPrice = False,
    as_json: AsJson = False,
) -> None:
    """Serve a model or an HTTP service. Again with the same name, it replaces the spec."""
    flags = {"name": name, "min_replicas": min_replicas, "max_replicas": max_replicas}
    flags |= {"nodes": nodes, "gpus_per_node": gpus, "gpu_type": gpu_type, "task": task}
    flags |= {"cpus": cpus, "memory": memory}
    more = {"secrets": secret or None, "env": variables_of(env)}
    spec, folder = _read(model, {k: v for k, v in (flags | more).items() if v is not None})
    if dry_run:
        show_spec(spec, as_json)
        return
    client = connect()
    shape = spec.model_dump(include=_OF_THE_PRICE, exclude_unset=True)
    price = client.estimate(shape | {"command": "true"})
    if estimate:
        show(price, as_json, _terms(spec, price, price.price_idr_per_hour))
        return
    endpoint = _apply(client, with_code(client, spec, folder) if folder else spec)
    tell(f"Deploying {endpoint.name}: {_terms(spec, price, endpoint.price_idr_per_hour)}")
    if not detach:
        endpoint = _follow(client, endpoint)
    usage = f"Base URL  {client.endpoints.base_url}\nModel     {endpoint.name}"
    if spec.command:
        usage += "\nThose are for OpenAI's API, if it implements that. All of its paths are at:"
        for label, address in _service_addresses(client, endpoint):
            usage += f"\n{label:<10}{address}"
    show(endpoint, as_json, usage)


def _service_addresses(client: Client, endpoint: Endpoint) -> list[tuple[str, str]]:
    return [
        ("Browser", endpoint.url or f"none: {_NO_DOMAIN}"),
        ("Programs", f"{client.endpoints.service_url(endpoint.name)}/"),
    ]


def _terms(spec: "EndpointSpec", shape: Estimate, each_idr_per_hour: int) -> str:
    counts = spec.min_replicas, spec.max_replicas or max(spec.min_replicas, 1)
    bounds = " to ".join(dict.fromkeys(format_idr(count * each_idr_per_hour) for count in counts))
    return f"{bounds} an hour, with {views.describe_size(shape)} for each replica"


def _read(model: str, flags: dict[str, object]) -> "tuple[EndpointSpec, Path | None]":
    """The spec, and the folder that its `code` is relative to, if it needs any."""
    from gardu.spec.loading import build_endpoint, load_endpoint
    from gardu.spec.requirements_file import uses_code

    if model.lower().endswith(_SPEC_SUFFIXES):
        spec = load_endpoint(model, **flags)
        sources = [spec.model or "", *spec.adapters.values()]
        has_code = spec.command or spec.code or any(text.startswith("./") for text in sources)
        has_code = has_code or spec.setup or uses_code(spec.requirements)
        return spec, Path(model).parent if has_code else None
    folder = Path(model).expanduser()
    is_folder = model.startswith((".", "/", "~"))
    last = folder.resolve().name if is_folder else re.split("[/:]", model.strip("/: "))[-1]
    given = {"name": re.sub(r"[^a-z0-9._-]+", "-", last.lower()).strip("._-")[:63], "model": model}
    if is_folder:
        return build_endpoint(given | {"model": "./"} | flags), folder
    return build_endpoint(given | flags), None


def _apply(client: Client, spec: "EndpointSpec") -> Endpoint:
    try:
        return client.endpoints.update(spec)
    except ApiError as error:
        if error.status != 404:
            raise
    return client.endpoints.create(spec)


def _follow(client: Client, endpoint: Endpoint) -> Endpoint:
    shown = None
    try:
        while endpoint.state in ("starting", "updating"):
            if endpoint.reason and endpoint.reason != shown:
                shown = endpoint.reason
                tell(shown.message)
            time.sleep(0.3)
            endpoint = client.endpoints.get(endpoint.name)
    except KeyboardInterrupt:
        tell(f"\nIt goes on, and is billed. Stop it with: gardu endpoint rm {endpoint.name}")
        raise typer.Exit(130) from None
    reason = endpoint.reason
    if reason and (endpoint.state == "stopped" or reason.code == "rolled_back"):
        raise GarduError(reason.message)
    tell("It starts with its first request." if endpoint.state == "idle" else "It is ready.")
    return endpoint


@app.command("ls")
def list_endpoints(as_json: AsJson = False) -> None:
    """List endpoints."""
    show_list(
        connect().endpoints.list(),
        as_json,
        "name state ready model paid_idr",
        ready=lambda found: f"{found.ready_replicas}/{found.wanted_replicas}",
        paid_idr=lambda found: found.cost_idr - found.refunded_idr,
    )


@app.command("show")
def show_endpoint(name: Name, as_json: AsJson = False) -> None:
    """Show an endpoint's state, replicas and price."""
    client = connect()
    found = client.endpoints.get(name)
    price = f"{format_idr(found.price_idr_per_hour)} an hour for each replica"
    if change := found.price_change:
        price += f"; {format_idr(change.price_idr_per_hour)} from {local_time(change.at)}"
    counts = f"{found.ready_replicas} ready, {found.wanted_replicas} wanted"
    rows = [
        ("Endpoint", f"{found.name} ({found.id})"),
        ("State", found.state + (f": {found.reason.message}" if found.reason else "")),
        ("Model", f"{found.model}, on {found.engine or 'its own command'}")
        if found.model
        else ("Runs", "its own command"),
        *(_service_addresses(client, found) if found.engine is None else ()),
        ("Replicas", f"{counts}, between {found.min_replicas} and {found.max_replicas}"),
        *(("", f"{replica.job_id} {replica.state}") for replica in found.replicas),
        ("Price", price),
        ("Paid", format_idr(found.cost_idr - found.refunded_idr)),
    ]
    show_rows(found, as_json, rows)


@app.command("open")
def open_endpoint(name: Name) -> None:
    """Print an HTTP service's address and, on a terminal, open it in a browser."""
    import webbrowser

    client = connect()
    found = client.endpoints.get(name)
    if found.engine:
        raise GarduError(f"{found.name} runs a model, which has no pages")
    if found.url is None:
        address = client.endpoints.service_url(found.name)
        raise GarduError(f"{_NO_DOMAIN}, so only a program with a key can call it, at {address}/")
    print(found.url)
    if sys.stdout.isatty():
        webbrowser.open(found.url)


@app.command()
def figures(
    name: Name,
    start: Annotated[
        str | None, Option("--from", help="The date or time to start from. By default, a day ago.")
    ] = None,
    end: Until = None,
    as_json: AsJson = False,
) -> None:
    """Show requests, errors, speed and cost."""
    found = connect().endpoints.figures(name, start=start, end=end)
    first = f"{found.first_token_ms_median} ms; 95% within {found.first_token_ms_p95} ms"
    speed = found.output_tokens_per_s
    rows = [
        ("Requests", found.requests),
        ("Errors", f"{found.errors}, and {found.refused} requests refused"),
        ("Tokens", f"{found.input_tokens} in, {found.output_tokens} out"),
        ("First token", first if found.first_token_ms_median else None),
        ("Speed", speed and f"{speed:.1f} tokens/s for each request"),
        ("Cost", format_idr(found.cost_idr)),
    ]
    show_rows(found, as_json, rows)


@app.command()
def logs(
    name: Name,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
) -> None:
    """Print the log of the newest replica. For another, use `gardu logs`."""
    client = connect()
    if (job_id := client.endpoints.get(name).newest_job_id) is None:
        raise GarduError(f"{name} has not had a replica yet")
    for text in client.logs(job_id, follow=follow):
        sys.stdout.write(text)
        sys.stdout.flush()


@app.command("rm")
def delete_endpoint(name: Name, as_json: AsJson = False) -> None:
    """Delete an endpoint. Requests in flight get the grace period."""
    show(connect().endpoints.delete(name), as_json, f"Deleted {name}.")


@top.command("models")
def list_shared_models(
    usage: Annotated[bool, Option("--usage", help="List what you used instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the operator's shared models, and their prices for a million tokens."""
    client = connect()
    if not usage:
        _show_models(list(client.endpoints.shared_models()), as_json)
        return
    show_list(
        client.endpoints.token_usage(limit=200),
        as_json,
        "from=started_at model requests input=input_tokens output=output_tokens cost",
        cost=lambda u: f"{format_idr(u.cost_micro_idr // 10**6)},{u.cost_micro_idr % 10**6:06}",
    )


@admin.command()
def publish(
    name: Annotated[str, Argument(help="What requests give as their model.")],
    endpoint_id: Annotated[str, Argument(help="The endpoint's id, from `gardu endpoint show`.")],
    input_price: Annotated[str, Option("--input", help="The price of a million input tokens.")],
    output_price: Annotated[str, Option("--output", help="The price of a million output tokens.")],
    as_json: AsJson = False,
) -> None:
    """Sell an endpoint's tokens to every customer, or change the prices."""
    prices_idr = parse_idr(input_price), parse_idr(output_price)
    _show_models([connect().admin.publish_model(name, endpoint_id, *prices_idr)], as_json)


@admin.command()
def withdraw(
    name: Annotated[str, Argument(help="The shared model's name.")], as_json: AsJson = False
) -> None:
    """Stop selling a model. Its endpoint goes on."""
    show(connect().admin.withdraw_model(name), as_json, f"Withdrew {name}.")


def _show_models(found: list[SharedModel], as_json: bool) -> None:
    prices = "input/million=input_price_idr_per_million output/million=output_price_idr_per_million"
    show_list(found, as_json, f"name {prices}")
