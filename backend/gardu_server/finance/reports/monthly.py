"""The operator's month, from the ledger."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gardu.models import AccountLine, FinanceReport, Utilisation
from gardu_server.billing import ledger
from gardu_server.billing.chart import ACCOUNTS, CHARGES, RETURNS, Account, Kind
from gardu_server.billing.metering import usage
from gardu_server.core.months import Month
from gardu_server.core.platform import Tx
from gardu_server.fleet import capacity
from gardu_server.identity.permissions import Caller
from gardu_server.jobs.reservations import earning

_Sums = Mapping[str, ledger.Sum]


def report(tx: Tx, caller: Caller, month: Month) -> FinanceReport:
    caller.require_admin()
    before = ledger.sums(tx, None, None, month.start) | _summed(earning.unearned(tx, month.start))
    during = ledger.sums(tx, None, month.start, month.end)
    during |= _summed(earning.adjustments(tx, month))
    lines = _trial_balance(before, during)
    moved_idr = {line.account: line.debit_idr - line.credit_idr for line in lines}
    closing_idr = {line.account: line.closing_idr for line in lines}
    charges_idr = {str(kind): during.get(kind, ledger.Sum()).amount_idr for kind in CHARGES}
    promo_spent_idr = -ledger.wallet_change(during, (*CHARGES, *RETURNS)).promo_idr
    promo_spent_idr += during[Kind.RESERVATION_EARNED].promo_idr
    promo_spent_idr -= during[Kind.RESERVATION_DEFERRED].promo_idr
    promo_idr = ledger.wallet_change(before).promo_idr + ledger.wallet_change(during).promo_idr
    refunds_idr, written_off_idr = moved_idr[Account.REFUNDS], moved_idr[Account.WRITE_OFFS]
    owed = Account.RECEIVABLE, Account.UNBILLED, Account.DEBTS
    # Only those who sell reservations have that account.
    if not (Kind.RESERVATION in before or Kind.RESERVATION in during):
        lines = [line for line in lines if line.account != Account.UNEARNED_RESERVATIONS]
    return FinanceReport(
        month=month.name,
        revenue_idr=-moved_idr[Account.REVENUE] - refunds_idr - written_off_idr - promo_spent_idr,
        charges_by_kind_idr=charges_idr,
        reservations_deferred_idr=-moved_idr[Account.UNEARNED_RESERVATIONS],
        refunds_idr=refunds_idr,
        written_off_idr=written_off_idr,
        promo_spent_idr=promo_spent_idr,
        deferred_revenue_idr=-closing_idr[Account.WALLET] - promo_idr,
        unearned_reservations_idr=-closing_idr[Account.UNEARNED_RESERVATIONS],
        promo_outstanding_idr=promo_idr,
        receivable_idr=sum(closing_idr[account] for account in owed),
        ppn_owed_idr=-moved_idr[Account.PPN_PAYABLE],
        pph23_withheld_idr=moved_idr[Account.PREPAID_PPH23],
        utilisation=_utilisation(tx, month),
        trial_balance=lines,
    )


def _summed(adjustments: Iterable[earning.Adjustment]) -> dict[str, ledger.Sum]:
    sums: dict[str, ledger.Sum] = {
        Kind.RESERVATION_DEFERRED: ledger.Sum(),
        Kind.RESERVATION_EARNED: ledger.Sum(),
    }
    for one in adjustments:
        amount_idr, promo_idr = sums[one.kind]
        sums[one.kind] = ledger.Sum(amount_idr + one.amount_idr, promo_idr + one.promo_idr)
    return sums


def _sides_idr(sums: _Sums) -> tuple[Counter[str], Counter[str]]:
    debits_idr, credits_idr = Counter[str](), Counter[str]()
    for kind, total in sums.items():
        debit, credit = ACCOUNTS[kind]
        debits_idr[debit] += total.amount_idr
        credits_idr[credit] += total.amount_idr
    return debits_idr, credits_idr


def _trial_balance(before: _Sums, during: _Sums) -> list[AccountLine]:
    opening_idr, earlier_credits_idr = _sides_idr(before)
    opening_idr.subtract(earlier_credits_idr)
    debits_idr, credits_idr = _sides_idr(during)
    return [
        AccountLine(
            account=account,
            opening_idr=opening_idr[account],
            debit_idr=debits_idr[account],
            credit_idr=credits_idr[account],
            closing_idr=opening_idr[account] + debits_idr[account] - credits_idr[account],
        )
        for account in Account
    ]


def _utilisation(tx: Tx, month: Month) -> list[Utilisation]:
    used = Counter(usage.gpu_seconds_by_type(tx, month))
    fleet = capacity.gpu_seconds_by_type(tx, month.start, max(month.start, min(month.end, tx.now)))
    return [
        Utilisation(
            gpu_type=name,
            used_gpu_hours=used[name] / 3600,
            fleet_gpu_hours=fleet[name] / 3600,
            percent=round(100 * used[name] / fleet[name], 2) if fleet[name] else None,
        )
        for name in sorted({*used, *fleet})
    ]
