"""`gardu secret`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gardu.cli.common import connect
from gardu.cli.output import AsJson, show, show_list
from gardu.errors import InputError
from gardu.files.text import NotText, decode_text, secret_value

app = typer.Typer(no_args_is_help=True, help="Values that only the jobs that name them are given.")
SecretName = Annotated[str, Argument(help="The variable's name, such as HF_TOKEN.")]

_MOST_BYTES = 256 * 1024


def read_secret(file: Path | None) -> str:
    """A file's or standard input's text, less the line end that editors and `echo` add."""
    with file.expanduser().open("rb") if file else sys.stdin.buffer as source:
        data = source.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise InputError(f"{file or 'the input'} is too large to be a secret")
    try:
        return secret_value(decode_text(data))
    except NotText as error:
        raise InputError(
            f"{file or 'the input'}: line {error.line} is not UTF-8; "
            "save it as UTF-8, or encode a binary secret with base64"
        ) from None


@app.command("set")
def set_secret(
    name: SecretName,
    file: Annotated[Path | None, Option(help="Read the value from this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Store a secret. It is asked for, or read from standard input, so no history keeps it."""
    is_typed = file is None and sys.stdin.isatty()
    value = typer.prompt(name, hide_input=True, err=True).strip() if is_typed else read_secret(file)
    secret = connect().set_secret(name, value)
    show(secret, as_json, f"Stored. A job gets it with 'secrets: [{secret.name}]'.")


@app.command("ls")
def list_secrets(as_json: AsJson = False) -> None:
    """List the secrets' names."""
    show_list(connect().secrets(), as_json, "name updated_at")


@app.command("rm")
def delete_secret(name: SecretName, as_json: AsJson = False) -> None:
    """Delete a secret. Jobs that are running keep it; those that wait will fail."""
    show(connect().delete_secret(name), as_json, f"Deleted {name}.")
