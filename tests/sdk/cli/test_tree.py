import subprocess
import sys

import pytest
from typer.main import get_command

from gardu.cli.tree import build


def commands_below(command, name="gardu"):
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from commands_below(child, f"{name} {child_name}")


def test_every_command_and_option_has_help():
    lacking = []
    for name, command in commands_below(get_command(build())):
        lacking += [] if command.help else [name]
        lacking += [f"{name} {p.name}" for p in command.params if not (p.help or p.hidden)]
    assert lacking == []


def test_a_group_is_built_alone_and_a_mistyped_one_with_all_that_it_could_be():
    every = get_command(build()).commands
    alone = get_command(build("volume")).commands
    assert list(alone) == ["volume"]
    assert list(alone["volume"].commands) == list(every["volume"].commands)
    assert list(get_command(build("volum")).commands) == list(every)


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("ps", {"gardu_server", "gardu_agent", "gardu.spec.fields", "gardu.client.transfers"}),
        ("ps", {"rich", "pygments", "click", "babel", "certifi", "gardu.cli.run"}),
        ("agent", {"gardu_server", "gardu_worker", "gardu.cli.jobs"}),
        ("run", {"gardu_server", "gardu_worker", "gardu.cli.admin"}),
    ],
)
def test_a_command_loads_only_what_it_needs(command, unwanted):
    script = f"import sys, gardu.cli.tree as tree; tree.build({command!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert unwanted & set(loaded) == set()
