"""PPh 23 slips that come after the payment."""

import pytest

from gardu import ApiError
from tests.server.finance.test_reports import excel
from tests.support.dashboard import operators_link, signed_in
from tests.support.money import run, wib
from tests.support.recovery import on_sqlite


def exported(world, month):
    rows = excel(world.admin.get(f"/v1/admin/exports/documents.csv?month={month}"))
    return [row["withholding_slip"] for row in rows if row["kind"] == "receipt"]


@on_sqlite
def test_a_slip_is_added_and_corrected_later_and_the_receipt_stays_as_it_was(world, customer):
    customer.top_up(1_000_000, received_idr=1_090_000)
    printed = customer.http.get("/v1/documents/KW-2027-1/pdf").content
    assert [document.withholding_slip for document in customer.billing.documents()] == ["", ""]
    world.go_to(wib(2027, 3, 2))

    world.finance.set_withholding_slip("INV/2027/1", "BP-l")
    assert exported(world, "2027-01") == ["BP-l"]
    browser = signed_in(world, operators_link(world))
    browser.send("/admin/documents", "withholding-slip", number=" BP-1 ")
    assert "Withholding slip: BP-1" in browser.get("/admin/documents").text
    assert exported(world, "2027-01") == ["BP-1"]

    receipt = customer.billing.document("KW/2027/1")
    assert (receipt.withholding_slip, receipt.settlement.withholding_slip) == ("BP-1", "")
    assert customer.http.get("/v1/documents/KW-2027-1/pdf").content == printed
    changes = [e.details for e in customer.client.audit_log() if e.action == "invoice.slip_set"]
    assert changes[0] == {"number": "BP-1", "replaces": "BP-l"}
    world.assert_sound()


def test_a_postpaid_invoice_takes_its_slip_once_it_is_paid(world, customer):
    customer.set_terms(credit_limit_idr=1_000_000)
    run(customer, 3600)
    world.go_to(wib(2027, 2, 2))
    with pytest.raises(ApiError, match="not paid yet"):
        world.finance.set_withholding_slip("INV/2027/1", "BP-2")
    world.finance.confirm_invoice("INV/2027/1", received_idr=80_660)
    receipt = world.finance.confirm_invoice("INV/2027/1", withholding_slip="BP-2")
    assert (receipt.withholding_slip, exported(world, "2027-02")) == ("BP-2", ["BP-2"])


def test_a_payment_in_full_has_no_slip(world, customer):
    paid = customer.top_up(1_000_000)
    assert customer.billing.document(paid.invoice_id).withholding_slip is None
    with pytest.raises(ApiError, match="No PPh 23 was withheld"):
        world.finance.set_withholding_slip(paid.invoice_id, "BP-3")
    with pytest.raises(ApiError, match="No PPh 23 was withheld"):
        world.finance.confirm_top_up(paid.id, withholding_slip="BP-3")
