"""All that an outside program can rely on. `make docs` runs this to rewrite the document."""

import inspect
import json
import tempfile
from contextlib import closing
from importlib import import_module

from pydantic import BaseModel, TypeAdapter
from typer.main import get_command

from gardu import Client
from gardu.cli.tree import build
from gardu.protocol import agent
from gardu_server.app.api import create_app
from gardu_server.core.platform import Platform
from gardu_server.core.settings import Settings
from tests.support.processes import ROOT

DOCUMENT = ROOT / "docs/openapi.json"
_MODULES = "gardu", "gardu.models", "gardu.train"


def openapi():
    with tempfile.TemporaryDirectory() as folder, closing(Platform(Settings(data_dir=folder))) as p:
        return create_app(p, lambda: True).openapi()


def agent_messages():
    sent = agent.AgentMessage | agent.Join | agent.Round
    received = agent.Desired | agent.Listing | agent.OutputsListing
    return {
        "sent": TypeAdapter(sent).json_schema(),
        "received": TypeAdapter(received).json_schema(),
    }


def names():
    """Commands with their flags, settings, and Python's names with their arguments."""
    found = {*_of_command("gardu", get_command(build()))}
    found |= {f"GARDU_{name.upper()}" for name in Settings.model_fields}
    for module in map(import_module, _MODULES):
        for name in getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"]):
            found |= {*_of_python(f"{module.__name__}.{name}", getattr(module, name))}
    with Client("http://127.0.0.1", "key") as client:
        parts = vars(client) | {"admin.finance": client.admin.finance, "volumes": client.volumes}
        for name, part in parts.items():
            if type(part).__name__.endswith("Client"):
                found |= {*_of_python(f"gardu.Client.{name}", type(part))}
    return sorted(found)


def _of_command(name, command):
    yield name
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{name} #{place}" for place in range(len(arguments)))
    for option in (p for p in command.params if p not in arguments):
        yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _of_command(f"{name} {child_name}", child)


def _of_python(name, thing):
    yield name
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    elif inspect.isclass(thing):
        for member, value in vars(thing).items():
            if member == "__init__" or not member.startswith("_"):
                yield from _of_python(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        for place, given in enumerate(parameters):
            yield f"{name}({given.name}{'' if given.kind == given.KEYWORD_ONLY else f' #{place}'})"
        yield f"{name} needs {[p.name for p in parameters if p.default is p.empty]}"


def _lines(value, depth):
    """A line for each operation and each schema, so that a change shows where it is."""
    if not (depth and isinstance(value, dict)):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    pairs = (f"{json.dumps(key)}: {_lines(part, depth - 1)}" for key, part in value.items())
    return "{\n" + ",\n".join(pairs) + "\n}"


if __name__ == "__main__":
    DOCUMENT.write_text(_lines(openapi(), 3) + "\n")
