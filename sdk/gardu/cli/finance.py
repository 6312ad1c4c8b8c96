"""`gardu admin`: prices, payments, documents, tax and accounts."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gardu.cli import common, views
from gardu.cli.admin import orgs
from gardu.cli.common import connect
from gardu.cli.output import AsJson, print_json, show, show_rows
from gardu.cli.views import idr, show_documents, show_prices, show_top_up, show_top_ups, show_wallet
from gardu.errors import InputError
from gardu.models import TaxRules
from gardu.money import format_idr
from gardu.parsing import parse_idr
from gardu.terminal import local_time, print_rows, tell

app = typer.Typer()
top_ups = typer.Typer(no_args_is_help=True, help="Customers' top-ups.")
documents = typer.Typer(no_args_is_help=True, help="Invoices, receipts and credit notes.")
app.add_typer(top_ups, name="top-up")
app.add_typer(documents, name="document")

Number = Annotated[str, Argument(help="The document's number, such as INV/2027/000001.")]
Received = Annotated[str | None, Option(help="The amount that arrived, if PPh 23 was withheld.")]
Reference = Annotated[str, Option(help="The bank's reference for the transfer.")]
Slip = Annotated[str, Option(help="The number of the PPh 23 slip.")]
Reason = Annotated[str, Option(help="The reason, which is printed on the document.")]
From = Annotated[
    str | None, Option("--from", help="When it takes effect, such as 2027-02-01. By default, now.")
]


def _rupiah(text: str | None) -> int | None:
    return None if text is None else parse_idr(text)


@app.command()
def price(
    gpu_type: Annotated[str, Argument(help="The type of GPU.")],
    amount: Annotated[str, Argument(help="The price, such as 74rb. `none` ends a regional one.")],
    spot: Annotated[
        str | None, Option(help="The spot price. By default, the price less the spot discount.")
    ] = None,
    region: Annotated[str | None, Option(help="Set the price for this region only.")] = None,
    start: From = None,
    as_json: AsJson = False,
) -> None:
    """Set the price of one GPU for one hour. Jobs already submitted keep theirs."""
    amount_idr, spot_idr = None if amount.lower() == "none" else parse_idr(amount), _rupiah(spot)
    client = connect()
    if region or start or amount_idr is None:
        line = client.admin.finance.schedule_price(
            gpu_type,
            amount_idr,
            spot_price_idr_per_gpu_hour=spot_idr,
            region=region,
            starts_at=start,
        )
        show_prices([line], as_json)
        return
    priced = client.admin.set_price(gpu_type, amount_idr, spot_price_idr_per_gpu_hour=spot_idr)
    as_spot = format_idr(priced.spot_price_idr_per_gpu_hour)
    text = f"{priced.name} costs {format_idr(amount_idr)} a GPU-hour; spot, {as_spot}."
    show(priced, as_json, text)


@app.command()
def cpu_price(
    amount: Annotated[
        str, Argument(help="For one processor for one hour. `none` takes no more such jobs.")
    ],
    memory: Annotated[str | None, Option(help="For one GiB for one hour. It may be 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set the price of jobs with no GPU. Jobs already submitted keep theirs."""
    if amount.lower() == "none":
        if memory is not None:
            raise InputError("--memory: leave it out with `none`")
        priced = connect().admin.withdraw_cpu_price()
    elif memory is None:
        raise InputError("give the price of a GiB of memory too, such as --memory 50")
    else:
        priced = connect().admin.set_cpu_price(parse_idr(amount), parse_idr(memory))
    show(priced, as_json, views.describe_cpu_price(priced))


@app.command()
def withdraw_price(
    price_id: Annotated[str, Argument(help="The price's id.")], as_json: AsJson = False
) -> None:
    """Drop a price that has not started. `gardu prices --history` has its id."""
    show(connect().admin.finance.withdraw_price(price_id), as_json, "Withdrawn.")


@app.command()
def terms(
    org_id: common.OrgId,
    discount: Annotated[
        str | None, Option(help="A percentage off every GPU and processor price.")
    ] = None,
    credit_limit: Annotated[
        str | None, Option(help="The credit limit, before PPN. 0 makes it prepaid.")
    ] = None,
    payment_days: Annotated[int | None, Option(help="Days allowed to pay an invoice.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an organisation's discount and credit limit, or change what is named."""
    typed: dict[str, Any] = {
        "discount_percent": discount,
        "credit_limit_idr": credit_limit,
        "payment_days": payment_days,
    }
    client = connect()
    now = client.admin.finance.terms(org_id)
    if changes := {name: value for name, value in typed.items() if value is not None}:
        now = client.admin.finance.set_terms(org_id, **now.model_dump() | changes)
    limit = f"{idr(now.credit_limit_idr)}, with {now.payment_days} days to pay"
    show(now, as_json, f"Discount      {now.discount_percent:g}%\nCredit limit  {limit}")


@orgs.command()
def suspend(org_id: common.OrgId, note: common.Note = "", as_json: AsJson = False) -> None:
    """Stop an organisation's jobs gracefully, and let it start nothing."""
    show_wallet(connect().admin.finance.suspend(org_id, note=note), as_json)


@orgs.command()
def resume(org_id: common.OrgId, as_json: AsJson = False) -> None:
    """Lift an admin's suspension."""
    show_wallet(connect().admin.finance.resume(org_id), as_json)


@orgs.command()
def forgive(
    org_id: common.OrgId,
    note: Annotated[str, Option(help="Why the debt is written off.")] = "",
    as_json: AsJson = False,
) -> None:
    """Write off the debt that a reversed payment has left."""
    show_wallet(connect().admin.finance.forgive_debt(org_id, note=note), as_json)


@top_ups.command("ls")
def list_top_ups(
    org: common.OnlyOrg = None,
    everything: Annotated[bool, Option("--all", help="List top-ups in every state.")] = False,
    limit: common.Limit = 200,
    as_json: AsJson = False,
) -> None:
    """List top-ups; by default, those that wait for payment."""
    show_top_ups(
        connect().admin.finance.top_ups(org_id=org, pending=not everything, limit=limit), as_json
    )


@top_ups.command("create")
def create_top_up(org_id: common.OrgId, amount: common.Amount, as_json: AsJson = False) -> None:
    """Make a top-up for a transfer that matches none. The amount is before PPN."""
    amount_idr = parse_idr(amount)
    show_top_up(connect().admin.finance.create_top_up(org_id, amount_idr), as_json)


@top_ups.command("confirm")
def confirm_top_up(
    top_up_id: common.TopUpId,
    received: Received = None,
    reference: Reference = "",
    slip: Slip = "",
    as_json: AsJson = False,
) -> None:
    """Confirm that a top-up's transfer has arrived."""
    paid = connect().admin.finance.confirm_top_up(
        top_up_id, received_idr=_rupiah(received), reference=reference, withholding_slip=slip
    )
    show_top_up(paid, as_json)


@documents.command("ls")
def list_documents(
    org: common.OnlyOrg = None,
    unpaid: common.Unpaid = False,
    limit: common.Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List documents."""
    show_documents(
        connect().admin.finance.documents(org_id=org, unpaid=unpaid, limit=limit), as_json
    )


@documents.command()
def pdf(number: Number, out: common.Out = ".", language: common.Language = None) -> None:
    """Save a document."""
    print(connect().admin.finance.save_document(number, out, language=language))


@documents.command("confirm")
def confirm_invoice(
    number: Number,
    received: Received = None,
    reference: Reference = "",
    slip: Slip = "",
    as_json: AsJson = False,
) -> None:
    """Confirm that a postpaid invoice has been paid."""
    receipt = connect().admin.finance.confirm_invoice(
        number, received_idr=_rupiah(received), reference=reference, withholding_slip=slip
    )
    show_documents([receipt], as_json)


@documents.command("slip")
def set_slip(
    number: Number,
    slip: Annotated[str, Argument(help="The number of the PPh 23 slip.")],
    as_json: AsJson = False,
) -> None:
    """Add or correct the PPh 23 slip of a paid invoice."""
    document = connect().admin.finance.set_withholding_slip(number, slip)
    show_documents([document], as_json)


@documents.command()
def credit(
    number: Number,
    note: Reason,
    amount: Annotated[
        str | None, Option(help="The amount, before PPN. By default, all that is left.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Issue a credit note. A top-up's amount leaves the wallet."""
    made = connect().admin.finance.credit_invoice(number, note=note, price_idr=_rupiah(amount))
    show_documents([made], as_json)


@documents.command()
def reissue(number: Number, note: Reason, as_json: AsJson = False) -> None:
    """Cancel an invoice, and issue it again with today's billing profile."""
    show_documents([connect().admin.finance.reissue_invoice(number, note=note)], as_json)


@app.command()
def tax(
    changes: Annotated[list[str] | None, Argument(help="Changes, such as ppn_percent=12.")] = None,
    start: From = None,
    as_json: AsJson = False,
) -> None:
    """Show tax rates and thresholds through time, or change some from a date."""
    if bare := [change for change in changes or () if "=" not in change]:
        raise InputError(f"{bare[0]!r} is not a change; write it like ppn_percent=12")
    _, *names = TaxRules.model_fields
    wanted = dict(change.split("=", 1) for change in changes or ())
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(
            f"{unknown[0]!r} is not one of {', '.join(names)}; the date goes in --from"
        )
    if start and not wanted:
        raise InputError("--from needs a change, such as ppn_percent=12")
    client = connect()
    if wanted:
        client.admin.finance.change_tax_rules(starts_at=start, **wanted)
    history = list(client.billing.tax_rules())[::-1]
    figures = ((name, *(getattr(rules, name) for rules in history)) for name in names)
    show_rows(
        history, as_json, [("from", *(local_time(rules.starts_at) for rules in history)), *figures]
    )


@app.command()
def finance(month: common.Month = None, as_json: AsJson = False) -> None:
    """Show a month's revenue, tax, utilisation and trial balance."""
    report = connect().admin.finance.report(month)
    if as_json:
        print_json(report)
        return
    figures = {name: value for name, value in report if isinstance(value, int)}
    figures = {f"{kind} charged": of for kind, of in report.charges_by_kind_idr.items()} | figures
    named = ((name.removesuffix("_idr").replace("_", " "), idr(of)) for name, of in figures.items())
    print_rows([("MONTH", report.month), *named, ("", "")])
    use = (
        (u.gpu_type, f"{u.used_gpu_hours:.2f}", f"{u.fleet_gpu_hours:.2f}", u.percent)
        for u in report.utilisation
    )
    print_rows([("TYPE", "GPU-HOURS USED", "IN THE FLEET", "%"), *use, [""] * 4])
    lines = [
        (a.account, a.opening_idr, a.debit_idr, a.credit_idr, a.closing_idr)
        for a in report.trial_balance
    ]
    totals = [sum(column) for column in zip(*(line[1:] for line in lines), strict=True)]
    rows = ((name, *map(idr, amounts)) for name, *amounts in lines)
    print_rows(
        [("ACCOUNT", "OPENING", "DEBIT", "CREDIT", "CLOSING"), *rows, ("total", *map(idr, totals))]
    )


@app.command()
def export(
    name: Annotated[str, Argument(help="What to export: journal, documents or coretax.")],
    month: common.Month = None,
    out: Annotated[Path, Option("--out", "-o", help="The folder to save to.")] = Path(),
) -> None:
    """Export a month's accounts."""
    files = connect().admin.finance.export(name, out, month=month)
    for file in files:
        print(file)
    if not files:
        tell("That month has no invoice with PPN, so there is nothing to import.")
