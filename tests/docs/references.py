"""Writes the reference pages that come from the code. `make docs` runs this."""

import json
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from typer.main import get_command

from gardu.cli.tree import build
from gardu.planner.request import PlanRequest
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.job import JobSpec
from gardu.spec.pool import PoolSpec
from gardu.spec.recipes.catalogue import RECIPES
from gardu_server.core.settings import Settings
from tests.support.processes import ROOT

FOLDER = ROOT / "docs/reference"
# The client and the agent read these straight from the environment.
CLIENT_VARIABLES = {
    "GARDU_URL": "The API's address. It wins over what `gardu login` saved.",
    "GARDU_API_KEY": "The API key. It wins over what `gardu login` saved.",
}
AGENT_VARIABLES = {
    "GARDU_URL": "The API's address, in place of `--url`.",
    "GARDU_JOIN_TOKEN": "The join token, in place of `--token`.",
    "GARDU_LOG_FORMAT": "`json` or `text`. By default, text on a terminal and JSON elsewhere.",
    "GARDU_CONTAINER_NETWORK": "A container network for one-node jobs, in place of their private "
    "networks. The node then serves one organisation at a time.",
    "GARDU_RUNTIME": "The runtime of the agents that `gardu up` and `gardu worker` start, "
    "in place of `--runtime`.",
    "GARDU_ENGINE_HOST": "The machine's name in Kubernetes or Slurm. The provider sets it.",
    "GARDU_POD_MEMORY_LIMIT": "A pod's limit, to name in a job's reason. The provider sets it.",
    "GARDU_POD_NETWORK_IS_OPEN": "Its cluster ignores network policies. The provider sets it.",
}
_UNITS = {
    "_seconds": {"days": 86400, "hours": 3600, "minutes": 60},
    "_bytes": {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20},
}


class Undescribed(Exception):
    """A field, command, option or setting has no description."""


def pages():
    return {"spec.md": spec_page(), "cli.md": cli_page(), "settings.md": settings_page()}


def spec_page():
    models = {"Job": JobSpec, "Endpoint": EndpointSpec}
    models |= {f"Recipe: {name}": recipe for name, recipe in RECIPES.items()}
    models |= {"Pool": PoolSpec, "Plan request": PlanRequest}
    return _page(
        "Spec reference",
        "Every key of a [job](../customers/jobs.md), an [endpoint](../customers/serving.md), a "
        "[recipe](../customers/training.md), a [pool](../operators/fleet.md) and a "
        "[plan request](../customers/planner.md). A duration is seconds, or text such as `15m`. "
        "Money is whole rupiah, or text such as `Rp1.500.000`. `a.b` is the key `b` inside `a`.",
        *(
            f"## {title}\n\n" + _table(["Key", "Values", "Default", "Meaning"], field_rows(model))
            for title, model in models.items()
        ),
    )


def field_rows(model, prefix=""):
    schema = model.model_json_schema(by_alias=False)
    for name, field in model.model_fields.items():
        key = prefix + name
        if model in RECIPES.values() and name == "name":  # The section's title gives it.
            continue
        default = _value(field.get_default(call_default_factory=True))
        default = "required" if field.is_required() else default
        values = _range(field) or _values(schema["properties"][name], schema.get("$defs", {}))
        yield f"`{key}`", values, default, _described(key, field.description)
        for nested in _models_in(field.annotation):
            if nested not in RECIPES.values():  # Each has a section of its own.
                yield from field_rows(nested, f"{key}.")


def _models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _range(field):
    """From the constraints, since the schema of a number that may be given as text has none."""
    constraints = [*field.metadata]
    for option in get_args(field.annotation):
        for note in getattr(option, "__metadata__", ()):
            constraints += getattr(note, "metadata", ())
    least = max((one.ge for one in constraints if hasattr(one, "ge")), default=None)
    most = min((one.le for one in constraints if hasattr(one, "le")), default=10**6)
    return f"{least:,} to {most:,}" if least is not None and most < 10**6 else None


def _values(schema, definitions):
    if "$ref" in schema:
        return _values(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_value, schema.get("enum") or [schema["const"]]))
    if "anyOf" in schema:
        options = [_values(one, definitions) for one in schema["anyOf"] if one != {"type": "null"}]
        return " or ".join(dict.fromkeys(options))
    kind = schema.get("type", "any")
    kind = {"string": "text", "array": "list", "object": "mapping"}.get(kind, kind)
    most = schema.get("maxItems") or schema.get("maxProperties")
    return f"{kind} of up to {most}" if most else kind


def cli_page():
    return _page(
        "CLI reference",
        "Every command and option. `gardu COMMAND --help` prints the same. "
        "[API, client and CLI](api.md#the-cli) has the exit codes.",
        *command_sections("gardu", get_command(build())),
    )


def command_sections(name, command):
    level = "#" * min(max(len(name.split()), 2), 4)
    yield f"{level} {name}\n\n{_described(name, command.help)}"
    rows = [_parameter_row(name, one) for one in command.params if _is_listed(one)]
    if rows:
        yield _table(["Argument or option", "Default", "Meaning"], rows)
    for child_name, child in sorted(getattr(command, "commands", {}).items()):
        if not child.hidden:
            yield from command_sections(f"{name} {child_name}", child)


def _is_listed(parameter):
    return not parameter.hidden and not parameter.name.endswith("_completion")


def _parameter_row(command_name, parameter):
    names = [*parameter.opts, *parameter.secondary_opts]
    if parameter.param_type_name == "argument":
        names = [(parameter.metavar or parameter.name).upper().strip("[].")]
    meaning = _described(f"{command_name} {names[0]}", parameter.help)
    if parameter.envvar:
        meaning += f" Also read from `{parameter.envvar}`."
    default = "" if parameter.default is False else _value(parameter.default)
    shown_names = ", ".join(f"`{name}`" for name in names)
    return shown_names, "required" if parameter.required else default, meaning


def settings_page():
    rows = [_setting_row(name, field) for name, field in Settings.model_fields.items()]
    return _page(
        "Settings",
        "Settings are environment variables. An empty variable counts as not set, and a command's "
        "option wins over its variable. [Jobs](../customers/jobs.md) lists the variables that "
        "Gardu sets inside a job.",
        "## Server\n\nGive every server process the same values, apart from the metrics address.",
        _table(["Variable", "Default", "Meaning"], rows),
        "## Client\n\n" + _variables(CLIENT_VARIABLES),
        "## Agent\n\n" + _variables(AGENT_VARIABLES),
    )


def _setting_row(name, field):
    variable = f"GARDU_{name.upper()}"
    default = _value(field.default)
    for unit, size in _UNITS.get(name[name.rfind("_") :], {}).items():
        count, rest = divmod(field.default or 0, size)
        if not rest and count > name.endswith("_seconds"):  # Not "1 days".
            default += f" ({count} {unit})"
            break
    return f"`{variable}`", default, _described(variable, field.description)


def _variables(meanings):
    return _table(["Variable", "Meaning"], [(f"`{name}`", text) for name, text in meanings.items()])


def _described(name, description):
    if not (description and description.strip()):
        raise Undescribed(f"{name} has no description")
    return " ".join(description.split())


def _value(value):
    plain = None if isinstance(value, BaseModel) else to_jsonable_python(value, fallback=str)
    if plain in (None, "", [], {}):
        return ""
    return f"`{plain if isinstance(plain, str) else json.dumps(plain)}`"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _page(title, *parts):
    notice = "<!-- `make docs` writes this page. Change the descriptions in the code. -->"
    return "\n\n".join([f"# {title}", notice, *parts]) + "\n"


if __name__ == "__main__":
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text)
