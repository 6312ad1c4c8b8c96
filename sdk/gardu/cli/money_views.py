"""How wallets, top-ups, documents and prices are printed, for customers and admins."""

from collections.abc import Iterable

from gardu.cli.output import print_json, show_list
from gardu.models import Document, Price, Statement, TopUp, Wallet
from gardu.money import format_idr
from gardu.terminal import local_time, print_rows
from gardu.units import format_seconds

_UNPAID = {
    "no_page": "The gateway gave no payment page.",
    "denied": "The payment was denied.",
    "failed": "The payment failed.",
    "cancelled": "The payment was cancelled at the gateway.",
    "expired": "The time to pay ran out.",
    "other_amount": "Another amount was paid, and is credited as a top-up of its own.",
}


def idr(amount_idr: int | None) -> str | None:
    return None if amount_idr is None else format_idr(amount_idr)


def show_wallet(wallet: Wallet, as_json: bool) -> None:
    if as_json:
        print_json(wallet)
        return
    promo = f", of which {idr(wallet.promo_idr)} promotional" * bool(wallet.promo_idr)
    limit = f"{idr(wallet.credit_used_idr)} used of {idr(wallet.credit_limit_idr)}"
    spending = f"{idr(wallet.spending_idr_per_hour)} an hour"
    if (seconds := wallet.lasts_seconds) is not None:
        spending += f", with funds for {format_seconds(seconds - seconds % 60 or seconds)}"
    rows = {
        "Balance": f"{idr(wallet.balance_idr)}{promo}",
        "Credit": (wallet.credit_limit_idr or wallet.credit_used_idr) and limit,
        "Held": idr(wallet.held_idr),
        "Available": idr(wallet.available_idr),
        "Spending": wallet.spending_idr_per_hour and spending,
        "Suspended": wallet.suspension and wallet.suspension.message,
    }
    print_rows((name, text) for name, text in rows.items() if text)


def show_top_up(top_up: TopUp, as_json: bool) -> None:
    if as_json:
        print_json(top_up)
        return
    is_transfer = top_up.state == "pending" and top_up.method == "bank_transfer"
    account = top_up.bank_account or "the operator's account"
    rows = {
        "Top-up": f"{top_up.id}, {top_up.state}",
        "Reason": top_up.reason and _UNPAID.get(top_up.reason, top_up.reason),
        "Amount": idr(top_up.amount_idr),
        "PPN": top_up.ppn_idr and f"{idr(top_up.ppn_idr)}, on a DPP of {idr(top_up.dpp_idr)}",
        "Total": idr(top_up.total_idr),
        "Pay at": top_up.payment_url
        and f"{top_up.payment_url}  (until {local_time(top_up.expires_at)})",
        "Transfer": is_transfer
        and f"{idr(top_up.payable_idr)} to {account}, with the note {top_up.transfer_note}",
        "Reversed": top_up.reversed_idr and idr(top_up.reversed_idr),
        "Invoice": top_up.invoice_id,
    }
    print_rows((name, text) for name, text in rows.items() if text)


def show_top_ups(top_ups: Iterable[TopUp], as_json: bool) -> None:
    show_list(
        top_ups,
        as_json,
        "id note org created method amount payable state",
        lambda t: (
            t.id,
            t.transfer_note,
            t.org_id,
            local_time(t.created_at),
            t.method,
            idr(t.amount_idr),
            idr(t.payable_idr),
            t.state,
        ),
    )


def show_documents(documents: Iterable[Document], as_json: bool) -> None:
    show_list(
        documents,
        as_json,
        "number kind issued buyer total owed due state slip",
        lambda d: (
            *(d.number, d.kind, local_time(d.issued_at), d.buyer.name, idr(d.total_idr)),
            *(idr(d.owed_idr or None), d.due_on, d.state),
            "awaited" if d.withholding_slip == "" else d.withholding_slip,
        ),
    )


def show_statement(statement: Statement, as_json: bool) -> None:
    if as_json:
        print_json(statement)
        return
    rows = {
        "opening balance": statement.opening_balance_idr,
        **statement.by_kind_idr,
        "closing balance": statement.closing_balance_idr,
    }
    heading = statement.month, "final" if statement.is_final else "so far"
    print_rows([heading, *((name, idr(amount_idr)) for name, amount_idr in rows.items())])


def show_prices(prices: Iterable[Price], as_json: bool) -> None:
    show_list(
        prices,
        as_json,
        "id type region from price/gpu-hour spot state",
        lambda p: (
            *(p.id, p.gpu_type, p.region, local_time(p.starts_at)),
            *(idr(p.price_idr_per_gpu_hour), idr(p.spot_price_idr_per_gpu_hour), p.state),
        ),
    )
