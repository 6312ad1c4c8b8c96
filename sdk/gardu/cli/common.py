"""The client, and the arguments and options that several commands take."""

import atexit
from typing import Annotated

import typer

from gardu.client.customer import Client

Amount = Annotated[str, typer.Argument(help="An amount of Rupiah, such as Rp1.500.000 or 1,5jt.")]
Language = Annotated[str | None, typer.Option(help="The language of documents: id or en.")]
Month = Annotated[str | None, typer.Option(help="A month, such as 2027-01. By default, this one.")]
# Not a Path, which would drop the slash that marks a new folder.
Out = Annotated[str, typer.Option("--out", "-o", help="The file or folder to save to.")]
Limit = Annotated[int, typer.Option(min=1, help="List at most this many.")]
Note = Annotated[str, typer.Option(help="A note that the customer sees.")]
OrgId = Annotated[str, typer.Argument(metavar="ORG", help="The organisation's id.")]
OnlyOrg = Annotated[
    str | None, typer.Option(help="List only those of the organisation with this id.")
]
Unpaid = Annotated[bool, typer.Option("--unpaid", help="List only unpaid invoices.")]
KeyId = Annotated[str, typer.Argument(help="The key's id.")]
KeyName = Annotated[str, typer.Argument(help="A name by which to know the key.")]
TopUpId = Annotated[str, typer.Argument(help="The top-up's id.")]
GpuType = Annotated[str | None, typer.Option(help="The type of GPU. `gardu prices` lists them.")]
Project = Annotated[str | None, typer.Option(help="The project that pays.")]
MaxRuntime = Annotated[str | None, typer.Option(help="Stop after this long, such as 90m.")]
MaxCost = Annotated[str | None, typer.Option(help="Spend no more than this, such as Rp500.000.")]
Env = Annotated[
    list[str] | None, typer.Option("--env", "-e", help="Set a variable, as NAME=VALUE. Repeatable.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the spec as it was understood, and stop.")
]
OnlyPrice = Annotated[bool, typer.Option("--estimate", help="Print the price, and stop.")]
Until = Annotated[str | None, typer.Option("--to", help="The date or time to stop before.")]


def connect() -> Client:
    """A client that stays open until the command ends."""
    client = Client()
    atexit.register(client.close)
    return client
