"""PPh 23 slips that come after the payment. They go on the sale, since a receipt never changes."""

from gardu import models as answers
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Tx
from gardu_server.finance.invoicing import documents
from gardu_server.finance.invoicing.models import Sale
from gardu_server.identity.audit import service as audit
from gardu_server.identity.permissions import Caller, lock_org


def set_slip(tx: Tx, caller: Caller, document_id: str, number: str) -> answers.Document:
    """Any of the sale's documents names it."""
    caller.require_admin()
    document = documents.find(tx, None, document_id)
    lock_org(tx, document.org_id)
    record(tx, caller.actor, tx.get_one(Sale, document.sale_id), number)
    return documents.views(tx, [document])[0]


def record(tx: Tx, actor: str, sale: Sale, number: str) -> None:
    if sale.settlement is None:
        raise Conflict("This invoice is not paid yet. Give the slip when you confirm its payment.")
    if not sale.settlement["withheld_idr"]:
        raise Conflict("No PPh 23 was withheld from this payment, so it has no slip.")
    earlier = sale.settlement["withholding_slip"]
    if number != earlier:
        sale.settlement = sale.settlement | {"withholding_slip": number}
        facts = {"number": number, "replaces": earlier}
        audit.record(tx, actor, "invoice.slip_set", sale.org_id, str(sale.invoice_id), **facts)
