import re

import pytest
import typer
from pydantic import BaseModel, Field

from tests.docs import references
from tests.support.processes import ROOT


def test_the_generated_pages_are_current():
    for name, text in references.pages().items():
        assert (references.FOLDER / name).read_text() == text, f"run 'make docs' for {name}"


def test_a_nested_field_needs_a_description():
    class Inner(BaseModel):
        size: int = 1

    class Outer(BaseModel):
        inner: Inner | None = Field(None, description="A block.")

    with pytest.raises(references.Undescribed, match=r"inner\.size"):
        list(references.field_rows(Outer))


def test_an_option_needs_a_description():
    app = typer.Typer()

    @app.command(help="Does it.")
    def run(size: int = 1): ...

    with pytest.raises(references.Undescribed, match="run --size"):
        list(references.command_sections("run", typer.main.get_command(app)))


@pytest.mark.parametrize(
    ("folders", "listed"),
    [
        (["sdk/gardu/client", "sdk/gardu/cli"], references.CLIENT_VARIABLES),
        (["worker"], references.AGENT_VARIABLES),
    ],
)
def test_the_clients_and_agents_variables_are_those_that_they_read(folders, listed):
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    source = "".join(file.read_text() for file in files if file.name != "launch_in_job.py")
    read = re.findall(r'(?:envvar=|os\.environ\.get\(|os\.environ\[)"(GARDU_\w+)"', source)
    assert set(read) == set(listed)
