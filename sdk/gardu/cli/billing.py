"""`gardu top-up`, `gardu billing` and `gardu budget`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gardu.cli.common import Amount, Language, Limit, Month, Out, TopUpId, Unpaid, connect
from gardu.cli.output import AsJson, show_list, show_rows
from gardu.cli.views import show_documents, show_statement, show_top_up, show_top_ups
from gardu.errors import InputError
from gardu.models import Budget
from gardu.parsing import parse_idr
from gardu.terminal import tell

top_ups = typer.Typer(no_args_is_help=True, help="Put money in the wallet.")
app = typer.Typer(no_args_is_help=True, help="Tax details, invoices, statements and exports.")
budgets = typer.Typer(no_args_is_help=True, help="Monthly budgets for projects and members.")


@top_ups.command("create")
def create_top_up(
    amount: Amount,
    method: Annotated[
        str | None,
        Option(help="How to pay: bank_transfer, gateway, qris, virtual_account or e_wallet."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what to pay, with PPN, and how."""
    amount_idr = parse_idr(amount)
    method = method and method.replace("-", "_")
    show_top_up(connect().billing.create_top_up(amount_idr, method=method), as_json)


@top_ups.command("ls")
def list_top_ups(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List top-ups."""
    show_top_ups(connect().billing.top_ups(limit=limit), as_json)


@top_ups.command("show")
def show_one_top_up(top_up_id: TopUpId, as_json: AsJson = False) -> None:
    """Show a top-up."""
    show_top_up(connect().billing.top_up(top_up_id), as_json)


@top_ups.command("cancel")
def cancel_top_up(top_up_id: TopUpId, as_json: AsJson = False) -> None:
    """Cancel a top-up that has not been paid."""
    show_top_up(connect().billing.cancel_top_up(top_up_id), as_json)


@app.command()
def profile(
    name: Annotated[str | None, Option(help="The legal name.")] = None,
    address: Annotated[str | None, Option(help="The address on invoices.")] = None,
    email: Annotated[str | None, Option(help="The email address for billing.")] = None,
    npwp: Annotated[str | None, Option(help="The tax number (NPWP).")] = None,
    nik: Annotated[str | None, Option(help="The NIK of a person with no NPWP.")] = None,
    nitku: Annotated[str | None, Option(help="A branch's tax number (NITKU).")] = None,
    buyer_type: Annotated[
        str | None, Option(help="The kind of buyer: regular, government or collector.")
    ] = None,
    language: Language = None,
    as_json: AsJson = False,
) -> None:
    """Show what invoices say about you, or change what is named. An empty value clears it."""
    typed = {"name": name, "address": address, "email": email, "npwp": npwp, "nik": nik}
    typed |= {"nitku": nitku, "buyer_type": buyer_type, "language": language}
    changes = {field: value for field, value in typed.items() if value is not None}
    client = connect()
    now = client.billing.profile()
    if changes:
        # The old NITKU begins with the old NPWP.
        kept = now.model_dump(exclude={"warnings", *(["nitku"] if npwp is not None else [])})
        now = client.billing.set_profile(**kept | changes)
    for warning in now.warnings:
        tell(f"warning: {warning}")
    show_rows(now, as_json, ((field, getattr(now, field) or None) for field in typed))


@app.command()
def documents(unpaid: Unpaid = False, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List invoices, receipts and credit notes."""
    show_documents(connect().billing.documents(unpaid=unpaid, limit=limit), as_json)


@app.command()
def pdf(
    what: Annotated[str, Argument(help="A document's number, a month, or a top-up's id.")],
    out: Out = ".",
    language: Language = None,
) -> None:
    """Save a document, a month's statement, or a top-up's proforma invoice."""
    client = connect()
    if what.strip().startswith("top_"):
        print(client.billing.save_proforma(what, out, language=language))
    elif re.match(r"\s*([0-9]|current)", what):
        print(client.billing.save_statement(what, out, language=language))
    else:
        print(client.billing.save_document(what, out, language=language))


@app.command()
def statement(
    month: Annotated[str, Argument(help="A month, such as 2027-01.")] = "current",
    as_json: AsJson = False,
) -> None:
    """Show how a month's opening balance became its closing one."""
    show_statement(connect().billing.statement(month), as_json)


@app.command()
def export(
    name: Annotated[str, Argument(help="What to export: usage or wallet for Excel, or focus.")],
    month: Month = None,
    out: Out = ".",
) -> None:
    """Save a month as CSV."""
    print(connect().billing.export(name, out, month=month))


@budgets.command("set")
def set_budget(
    amount: Amount,
    project: Annotated[str | None, Option(help="The project that the budget is for.")] = None,
    member: Annotated[str | None, Option(help="The id of the member that it is for.")] = None,
    alerts: Annotated[
        str | None, Option(help="The percentages at which to alert. A new budget has 50,80,100.")
    ] = None,
    hard_stop: Annotated[bool | None, Option(help="Stop jobs when it runs out.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make or change the budget of a project, a member or, with neither, everyone."""
    amount_idr, scope = parse_idr(amount), (project and project.strip().lower(), member)
    if alerts and not re.fullmatch(r"[0-9%,; ]+", alerts):
        raise InputError(
            f"--alerts: {alerts!r} is not a list of whole percentages, such as 50,80,100"
        )
    percents = None if alerts is None else [int(text) for text in re.findall("[0-9]+", alerts)]
    billing = connect().billing
    old = next((b for b in billing.budgets() if (b.project, b.member_id) == scope), None)
    if old:
        percents = old.alert_percents if percents is None else percents
        stops = old.hard_stop if hard_stop is None else hard_stop
        budget = billing.update_budget(old.id, amount_idr, alert_percents=percents, hard_stop=stops)
    else:
        terms: dict[str, Any] = {} if percents is None else {"alert_percents": percents}
        terms |= {"project": project, "member_id": member, "hard_stop": bool(hard_stop)}
        budget = billing.create_budget(amount_idr, **terms)
    _show_budgets([budget], as_json)


@budgets.command("ls")
def list_budgets(as_json: AsJson = False) -> None:
    """List budgets, with what each has spent this month."""
    _show_budgets(connect().billing.budgets(), as_json)


@budgets.command("rm")
def delete_budget(
    budget_id: Annotated[str, Argument(help="The budget's id.")], as_json: AsJson = False
) -> None:
    """Delete a budget."""
    _show_budgets([connect().billing.delete_budget(budget_id)], as_json)


def _show_budgets(found: Iterable[Budget], as_json: bool) -> None:
    show_list(
        found,
        as_json,
        "id project member_id spent_idr budget=amount_idr alerts hard_stop",
        alerts=lambda budget: " ".join(f"{percent}%" for percent in budget.alert_percents) or None,
        hard_stop=lambda budget: "yes" if budget.hard_stop else "no",
    )
