"""The client, and the arguments and options that several commands take."""

import atexit
from typing import Annotated, Any

from pydantic import BaseModel
from typer import Argument, Context, Option

from gardu.client.customer import Client

Amount = Annotated[str, Argument(help="An amount of Rupiah, such as Rp1.500.000 or 1,5jt.")]
Language = Annotated[str | None, Option(help="The language of documents: id or en.")]
Month = Annotated[str | None, Option(help="A month, such as 2027-01. By default, this one.")]
# Not a Path, which would drop the slash that marks a new folder.
Out = Annotated[str, Option("--out", "-o", help="The file or folder to save to.")]
Limit = Annotated[int, Option(min=1, help="List at most this many.")]
Note = Annotated[str, Option(help="A note that the customer sees.")]
OrgId = Annotated[str, Argument(metavar="ORG", help="The organisation's id.")]
OnlyOrg = Annotated[str | None, Option(help="List only those of the organisation with this id.")]
Unpaid = Annotated[bool, Option("--unpaid", help="List only unpaid invoices.")]
KeyId = Annotated[str, Argument(help="The key's id.")]
KeyName = Annotated[str, Argument(help="A name by which to know the key.")]
TopUpId = Annotated[str, Argument(help="The top-up's id.")]
GpuType = Annotated[str | None, Option(help="The type of GPU. `gardu prices` lists them.")]
Project = Annotated[str | None, Option(help="The project that pays.")]
MaxRuntime = Annotated[str | None, Option(help="Stop after this long, such as 90m.")]
MaxCost = Annotated[
    str | None, Option("--max-cost", help="Spend no more than this, such as Rp500.000.")
]
GpusPerNode = Annotated[int | None, Option("--gpus", help="GPUs on each node.")]
Cpus = Annotated[str | None, Option(help="Processors on each node. By default, the GPUs' share.")]
Memory = Annotated[
    str | None, Option(help="Memory on each node, such as 16GB. By default, the GPUs' share.")
]
Env = Annotated[list[str] | None, Option("--env", "-e", help="A variable, NAME=VALUE. Repeatable.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the spec as it was understood, and stop.")]
OnlyPrice = Annotated[bool, Option("--estimate", help="Print the price, and stop.")]
Until = Annotated[str | None, Option("--to", help="The date or time to stop before.")]


def connect(timeout_seconds: float = 30) -> Client:
    """A client that stays open until the command ends."""
    client = Client(timeout_seconds=timeout_seconds)
    atexit.register(client.close)
    return client


def given_fields(context: Context, model: type[BaseModel]) -> dict[str, Any]:
    """The options that were given, of the command's parameters that are named as its fields."""
    given = {}
    for name, value in context.params.items():
        if name in model.model_fields and value not in (None, (), []):
            given[name] = list(value) if isinstance(value, tuple) else value
    return given
