"""`check-books`: recomputes every balance and charge from the records."""

from gardu.models import BooksReport
from gardu_server.billing import reconciliation as ledger_check
from gardu_server.core.platform import Tx
from gardu_server.finance import reconciliation as finance_check
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import views
from gardu_server.jobs.reservations import earning
from gardu_server.serving import tokens
from gardu_server.storage.volumes import billing as storage_billing


def check(tx: Tx, caller: Caller) -> BooksReport:
    """Read one snapshot, so this is as true on a busy system as on a stopped one."""
    caller.require_admin()
    attempts = views.attempt_facts(tx)
    totals = ledger_check.recompute(tx, attempts)
    differences = totals.differences
    differences += earning.compare(tx, totals)
    differences += storage_billing.compare(tx, totals)
    differences += tokens.compare(tx, totals)
    differences += finance_check.compare(tx, totals)
    return BooksReport(
        wallets=totals.wallets,
        entries=totals.entries,
        attempts=len(attempts),
        differences=differences,
    )
