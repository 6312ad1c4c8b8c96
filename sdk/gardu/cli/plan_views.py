"""How plans are printed and saved."""

import io
from pathlib import Path

from gardu.cli.views import duration
from gardu.errors import InputError
from gardu.models import BuyOrRent, Plan, PlanOption
from gardu.money import format_idr
from gardu.terminal import plain, print_rows, tell
from gardu.units import format_seconds

_CAUSES = {
    "tensor_parallel": "tp traffic",
    "data_parallel": "dp traffic",
    "pipeline": "pipeline bubble",
}
_AVAILABILITY = {"queue": "after a wait", "over_quota": "over quota", "never": "not here"}
_MARK = "# Written by gardu plan."


def show_plan(plan: Plan, *, is_first: bool = True) -> None:
    print(("" if is_first else "\n") + plain(plan.understood), end="\n\n")
    if plan.reason:
        print(plain(plan.reason), end="\n\n")
    best = plan.options[0]
    print_rows(_facts(best))
    if len(plan.options) > 1:
        rows = [_row(option) for option in plan.options]
        used = [name for name in rows[0] if any(row[name] for row in rows)]
        print()
        cells = [[row[name] or "" for name in used] for row in rows]
        print_rows([[name.upper() for name in used], *cells])
    notes = list(plan.notes)
    if gpus := plan.stops_paying_above_gpus:
        notes.insert(0, f"Above {gpus:,} × {best.gpu_type}, each does under 80% of its best.")
    print("".join(f"\n{plain(note)}" for note in notes), end="\n" * bool(notes))


def write_spec(plan: Plan, file: Path) -> None:
    """It replaces only a file that it wrote, since a spec that was typed is somebody's work."""
    from pydantic import ValidationError
    from ruamel.yaml import YAML

    from gardu.spec.endpoint import EndpointSpec
    from gardu.spec.fields import first_problem
    from gardu.spec.job import JobSpec

    best = plan.options[0]
    if not best.fits or plan.reason:
        raise InputError(f"{file} was not written: no option is what you asked for")
    try:
        (EndpointSpec if best.serving else JobSpec).model_validate(best.spec)
    except ValidationError as error:  # A plan may have more nodes or replicas than a spec.
        raise InputError(f"{file} was not written: {first_problem(error)}") from None
    if file.is_file() and file.stat().st_size and _MARK.encode() not in file.read_bytes()[:200]:
        raise InputError(f"{file} exists and is not from gardu plan; remove it, or name another")
    text = io.StringIO()
    YAML().dump(best.spec, text)
    lines = [_MARK, f"# {plan.understood}", *(f"# {todo}" for todo in _left_to_do(best))]
    file.write_text(
        "".join(f"{' '.join(line.split())}\n" for line in lines) + text.getvalue(), "utf-8"
    )
    tell(f"Wrote {file}. Start it with: gardu {'deploy' if best.serving else 'run'} {file}")
    for todo in _left_to_do(best):
        tell(todo)


def show_comparison(answer: BuyOrRent) -> None:
    month, percent = answer.break_even_month, answer.break_even_utilisation_percent
    owning, each = map(format_idr, (answer.owning_idr_per_month, answer.owning_idr_per_gpu_hour))
    print(f"At this use of {answer.gpu_type}, it is cheaper to {answer.cheaper}. All before PPN.\n")
    print_rows(
        [
            ("Renting", f"{format_idr(answer.renting_idr_per_month)} a month"),
            ("Owning", f"{owning} a month, or {each} for each GPU-hour that is used"),
            *((f"  {cause}", format_idr(idr)) for cause, idr in answer.monthly_idr.items()),
            ("Purchase", format_idr(answer.purchase_idr)),
            ("Energy", f"{answer.kwh_per_month:,.0f} kWh a month"),
            ("Break-even use", f"{percent:.1f}%" if percent is not None else "none"),
            ("Paid back", f"in month {month}" if month else "not in its life"),
        ]
    )
    print("\nChange any of these with --set NAME=VALUE:\n")
    print_rows(
        (a.name, f"{a.value:.15g}", "given" if a.is_given else "", a.meaning)
        for a in answer.assumptions
    )


def _left_to_do(option: PlanOption) -> list[str]:
    from gardu.planner import specs

    spec = option.spec
    recipe = spec.get("recipe", {})
    needs = {
        "With no data it learns synthetic tokens: set recipe.data and recipe.tokenizer.": (
            recipe.get("name") == "pretrain" and "data" not in recipe
        ),
        f"Put the rows in {specs.OWN_DATA}, or change recipe.data.": (
            recipe.get("data") == specs.OWN_DATA
        ),
        f"Put the weights in {specs.OWN_MODEL}, or change the model.": (
            (recipe or spec).get("model") == specs.OWN_MODEL
        ),
        "Change the command to your own, which finds the layout in env.": "command" in spec,
    }
    return [todo for todo, is_needed in needs.items() if is_needed]


def _about(amount_idr: int) -> str:
    """An estimate has three digits at most."""
    return format_idr(round(amount_idr, 3 - len(str(amount_idr))))


def _layout(option: PlanOption) -> str:
    layout = option.layout
    words = [f"{key} {layout[key]}" for key in ("dp", "tp", "pp") if layout[key] > 1]
    if not option.serving:
        stage, shards = layout["zero_stage"], layout.get("dp_shard")
        words += [f"ZeRO-{stage}" + f" over {shards}" * bool(shards)] * bool(stage)
        words += [f"{layout['grad_accum']} × {layout['micro_batch']}"]
        words += ["recompute"] * layout["activation_checkpointing"]
    return ", ".join(words) or "one GPU"


def _bottleneck(option: PlanOption) -> str:
    cause = _CAUSES.get(option.bottleneck, option.bottleneck.replace("_", " "))
    return f"{cause} over {option.bottleneck_link}" if option.bottleneck_link else cause


def _facts(option: PlanOption) -> list[tuple[str, str]]:
    from gardu.planner import wording

    place = str(wording.set_up(option)) + f" on {option.nodes:,} nodes" * (option.nodes > 1)
    place += f" in {option.region}" * bool(option.region)
    if option.price_idr_per_gpu_hour is not None:
        place += f", {format_idr(option.price_idr_per_gpu_hour * option.gpus)} an hour"
    items = ", ".join(f"{_memory_name(n)} {gib:,.1f}" for n, gib in option.memory if gib)
    memory = f"{option.memory_gib_per_gpu:,.1f} of {option.usable_gib_per_gpu:,.1f} GiB: {items}"
    facts = [("GPUs", place), ("Layout", wording.layout(option.layout)), ("Memory", memory)]
    if not option.fits:
        return facts
    least, most = option.tokens_per_s_range
    speed = f"{option.tokens_per_s:,.0f} tokens/s ({least:,.0f} to {most:,.0f})"
    share = option.time_shares[option.bottleneck]
    facts += [
        ("Speed", speed + f", MFU {option.mfu or 0:.0%}" * bool(option.mfu)),
        ("Bottleneck", f"{_bottleneck(option)}, {share:.0%} of the time"),
    ]
    return facts + (_serving_facts(option) if option.serving else _training_facts(option))


def _training_facts(option: PlanOption) -> list[tuple[str, str]]:
    if not (option.hours and option.hours_range and (faults := option.faults)):
        return [("Time", "give --tokens for the hours and the cost")]
    facts = [
        ("Time", f"{duration(option.hours)} ({' to '.join(map(duration, option.hours_range))})")
    ]
    if option.cost_range_idr:
        spread = " to ".join(map(_about, option.cost_range_idr))
        with_ppn = _about(option.cost_with_ppn_idr or 0)
        facts += [("Cost", f"{_about(option.cost_idr or 0)} ({spread}), or {with_ppn} with PPN")]
    lost, every = duration(faults.lost_hours), format_seconds(faults.checkpoint_interval_seconds)
    return [
        *facts,
        ("Energy", f"{option.kwh:,.1f} kWh"),
        ("Faults", f"{faults.expected:,.2f} expected, losing {lost}; a checkpoint every {every}"),
    ]


def _serving_facts(option: PlanOption) -> list[tuple[str, str]]:
    if (load := option.serving) is None:
        return []
    each = f"{load.tokens_per_s_per_request:,.1f} tokens/s each"
    first = f"the first after {load.first_token_seconds:,.2f} s"
    facts = [
        ("Requests", f"{load.concurrency:,} at once, of {load.max_concurrency:,}; {each}, {first}")
    ]
    if load.idr_per_million_tokens is not None:
        price, with_ppn = map(
            _about, (load.idr_per_million_tokens, load.idr_per_million_tokens_with_ppn or 0)
        )
        facts += [("Cost", f"{price} a million output tokens when busy, or {with_ppn} with PPN")]
    return facts


def _row(option: PlanOption) -> dict[str, object]:
    load = option.serving
    per_million_idr = load and load.idr_per_million_tokens
    marks = [*option.best_for, _AVAILABILITY.get(option.availability or "")]
    return {
        "gpus": f"{option.gpus:,} × {option.gpu_type}",
        "region": option.region,
        "layout": _layout(option),
        "gib": f"{option.memory_gib_per_gpu:,.0f}",
        "requests": load and load.concurrency,
        "tokens/s": f"{option.tokens_per_s:,.0f}",
        "scaling": option.scaling_efficiency and f"{option.scaling_efficiency:.0%}",
        "time": option.hours and duration(option.hours),
        "cost": option.cost_idr and _about(option.cost_idr),
        "per-million": per_million_idr and _about(per_million_idr),
        "bottleneck": _bottleneck(option),
        "note": ", ".join(filter(None, [*marks, "does not fit" * (not option.fits)])),
    }


def _memory_name(field: str) -> str:
    return field.replace("kv_", "KV ").replace("_", " ")
