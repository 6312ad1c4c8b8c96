"""`gardu recipes`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument

from gardu.cli.output import AsJson, print_json, show_list
from gardu.errors import InputError
from gardu.terminal import print_rows

app = typer.Typer()


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="A recipe whose options to show.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the recipes that a job can run in place of a command. Needs no server."""
    from gardu.spec.recipes import catalogue

    found = {recipe.name: recipe for recipe in catalogue.describe()}
    if name is None:
        show_list(found.values(), as_json, "name what=description")
    elif (recipe := found.get(name.lower().replace("_", "-"))) is None:
        raise InputError(f"there is no recipe '{name}'; there are {', '.join(found)}")
    elif as_json:
        print_json(recipe)
    else:
        print(f"{recipe.description}\n")
        rows = _rows(recipe.options, recipe.options.get("$defs", {}))
        print_rows([("OPTION", "DEFAULT", "MEANING"), *rows])


def _rows(
    schema: dict[str, Any], parts: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str, str]]:
    for name, option in schema["properties"].items():
        kinds = option.get("anyOf", [option])
        if choices := [str(choice) for kind in kinds for choice in kind.get("enum", ())]:
            choices = [f"One of: {', '.join(choices)}."]
        default = option.get("default")
        shown = "-" if default is None or isinstance(default, dict) else str(default).lower()
        if prefix + name != "name":
            yield (
                prefix + name,
                "required" if name in schema.get("required", ()) else shown,
                " ".join([option.get("description", ""), *choices]).strip(),
            )
        for reference in filter(None, (kind.get("$ref") for kind in kinds)):
            yield from _rows(parts[reference.rpartition("/")[2]], parts, f"{prefix}{name}.")
