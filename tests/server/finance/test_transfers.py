"""Top-ups by bank transfer, and the documents that they give."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from gardu import ApiError
from gardu_server.finance.invoicing.sales import TransferIn
from gardu_server.finance.payments import top_ups
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import reconciliation
from tests.support.money import SELLER, pdf_text, run, wib
from tests.support.recovery import on_sqlite


def numbers(customer, kind):
    return sorted(document.number for document in customer.billing.documents(kind=kind))


def closing(world):
    return {
        line.account: line.closing_idr
        for line in world.finance.report().trial_balance
        if line.closing_idr
    }


@on_sqlite
def test_a_transfer_is_credited_once_when_an_admin_confirms_it(world, customer):
    made = customer.http.post("/v1/top-ups", json={"amount_idr": "1jt"}).json()
    shown = [
        made[name]
        for name in ("state", "amount_idr", "dpp_idr", "ppn_idr", "total_idr", "bank_account")
    ]
    assert shown == [
        "pending",
        1_000_000,
        916_667,
        110_000,
        1_110_000,
        SELLER["seller_bank_account"],
    ]
    assert (customer.wallet().balance_idr, numbers(customer, None)) == (0, [])
    proforma = pdf_text(customer.http.get(f"/v1/top-ups/{made['id']}/pdf"))
    assert all(part in proforma for part in ("Proforma", "Rp1.110.000", "123-456-7890", made["id"]))

    route = f"/v1/admin/top-ups/{made['id']}/confirm"
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(world.admin.post, [route] * 4))
    assert {(answer.status_code, answer.json()["state"]) for answer in answers} == {(200, "paid")}
    assert [(entry.kind, entry.amount_idr) for entry in customer.entries()] == [
        ("top_up", 1_000_000)
    ]
    assert numbers(customer, None) == ["INV/2027/000001", "KW/2027/000001"]
    assert closing(world) == {"bank": 1_110_000, "wallet": -1_000_000, "ppn_payable": -110_000}
    assert world.admin.post(route, json={"received_idr": 1_090_000}).status_code == 409
    assert customer.http.post(f"/v1/top-ups/{made['id']}/cancel").status_code == 409
    world.assert_sound()


def test_withholding_is_split_off_and_any_other_shortfall_is_refused(world, customer):
    top_up_id = customer.billing.create_top_up(1_000_000).id
    with pytest.raises(ApiError, match=r"Rp1\.110\.000, or Rp1\.090\.000 with 2% PPh 23"):
        world.finance.confirm_top_up(top_up_id, received_idr=1_100_000)
    with pytest.raises(ApiError, match="since there is a slip"):
        world.finance.confirm_top_up(top_up_id, withholding_slip="BP-1")
    world.finance.confirm_top_up(top_up_id, received_idr=1_090_000, withholding_slip="BP-1")
    assert customer.wallet().balance_idr == 1_000_000
    assert closing(world) == {
        "bank": 1_090_000,
        "prepaid_pph23": 20_000,
        "wallet": -1_000_000,
        "ppn_payable": -110_000,
    }
    receipt = pdf_text(customer.http.get("/v1/documents/KW-2027-000001/pdf"))
    assert all(part in receipt for part in ("-Rp20.000", "Diterima Rp1.090.000", "BP-1"))


def test_a_repeated_confirmation_that_says_something_new_is_refused(world, customer):
    first = {"received_idr": 1_090_000, "reference": "TRF-1"}
    top_up_id = customer.top_up(1_000_000, **first).id
    for same in ({}, first):
        assert world.finance.confirm_top_up(top_up_id, **same).state == "paid"
    world.finance.confirm_top_up(top_up_id, withholding_slip="BP-1")
    for change, cause in (
        ({"reference": "TRF-2"}, "the reference 'TRF-1'"),
        ({"withholding_slip": "BP-2"}, "the slip 'BP-1'"),
    ):
        with pytest.raises(ApiError, match=f"confirmed already, with {cause}"):
            world.finance.confirm_top_up(top_up_id, **change)


def test_a_government_buyer_collects_the_ppn_itself(world, customer):
    customer.billing.set_profile(npwp="01.312.166.0-091.000", buyer_type="Government")
    paid = customer.top_up(1_000_000, received_idr=980_000)
    assert (paid.payable_idr, customer.billing.document(paid.invoice_id).tax_code) == (
        1_000_000,
        "02",
    )
    assert closing(world) == {"bank": 980_000, "prepaid_pph23": 20_000, "wallet": -1_000_000}
    for price_idr in (333_333, None):
        world.finance.credit_invoice(paid.invoice_id, note="Mistake", price_idr=price_idr)
        world.assert_sound()
    assert closing(world) == {}


def test_a_seller_who_is_no_pkp_charges_no_ppn(new_world):
    customer = new_world().customer(0)
    paid = customer.top_up(1_000_000)
    assert (paid.dpp_idr, paid.ppn_idr, paid.total_idr) == (0, 0, 1_000_000)
    assert "bukan PKP" in pdf_text(customer.http.get(f"/v1/documents/{paid.invoice_id}/pdf"))


def test_rates_change_on_their_date_and_an_earlier_top_up_keeps_its_own(world, customer):
    world.finance.change_tax_rules(starts_at="2027-02-01", dpp_numerator=1, dpp_denominator=1)
    world.finance.change_tax_rules(starts_at="2027-01-20", meterai_above_idr="1jt")
    early = customer.billing.create_top_up(1_000_000)
    world.now = wib(2027, 2, 1)
    late = customer.top_up(1_000_000)
    assert (world.finance.confirm_top_up(early.id).ppn_idr, late.ppn_idr) == (110_000, 120_000)
    assert customer.billing.document(late.invoice_id).tax_code == "01"
    assert "bea meterai" in pdf_text(customer.http.get("/v1/documents/KW-2027-000001/pdf"))
    for wrong in ({"starts_at": "2027-01-01"}, {"dpp_numerator": 2}):
        assert world.admin.post("/v1/admin/tax-rules", json=wrong).status_code == 422


def test_numbers_have_no_gaps_under_concurrency_and_rollbacks(world):
    customers = [world.customer(0) for _ in range(4)]

    def confirm(number):
        made = world.write(top_ups.create, "test", customers[number % 4].org_id, 1000, None)
        try:
            with world.platform.write() as tx:
                top_ups.confirm(tx, SYSTEM, made.id, TransferIn())
                if number % 3 == 0:
                    raise InterruptedError
        except InterruptedError:
            pass

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(confirm, range(36)))
    for kind, prefix in (("invoice", "INV"), ("receipt", "KW")):
        found = sorted(document.number for document in world.finance.documents(kind=kind))
        assert found == [f"{prefix}/2027/{number:06}" for number in range(1, 25)]
    world.now = wib(2028, 1, 1)
    assert (
        customers[0].billing.document(customers[0].top_up(1).invoice_id).number == "INV/2028/000001"
    )
    world.assert_sound()


def test_a_document_never_changes_and_is_corrected_by_credit_note(world, customer):
    paid = customer.top_up(1_000_000)
    route = f"/v1/documents/{paid.invoice_id}/pdf"
    before = customer.http.get(route).content
    profile = customer.billing.set_profile(
        name="PT Pelanggan", npwp="01.312.166.1-091.000", nitku="000002"
    )
    assert (profile.nitku, "check digit" in profile.warnings[0]) == ("0013121661091000000002", True)
    world.now = wib(2027, 1, 20)
    assert customer.http.get(route).content == before
    for statement in ("UPDATE documents SET year = 1", "DELETE FROM documents"):
        with pytest.raises(DBAPIError, match="append-only"), world.platform.write() as tx:
            tx.execute(text(statement))

    new = world.finance.reissue_invoice("INV/2027/000001", note="NPWP added")
    assert (new.buyer.npwp, new.refers_to, new.total_idr, new.state) == (
        profile.npwp,
        "INV/2027/000001",
        1_110_000,
        "paid",
    )
    cancelling = customer.billing.document("NK/2027/000001")
    assert (cancelling.buyer.npwp, cancelling.total_idr) == (None, 1_110_000)
    assert customer.billing.document(paid.invoice_id).state == "cancelled"
    assert (customer.wallet().balance_idr, customer.http.get(route).content) == (1_000_000, before)
    with pytest.raises(ApiError, match="has been replaced"):
        world.finance.credit_invoice(paid.invoice_id, note="x")

    notes = [
        world.finance.credit_invoice(new.id, note="x", price_idr=idr)
        for idr in (100_041, 100_041, None)
    ]
    assert [sum(getattr(note, name) for note in notes) for name in ("dpp_idr", "ppn_idr")] == [
        916_667,
        110_000,
    ]
    assert (customer.billing.top_up(paid.id).state, closing(world)) == ("reversed", {})
    with pytest.raises(ApiError, match="credited in full"):
        world.finance.credit_invoice(new.id, note="x")
    world.assert_sound()


@pytest.mark.parametrize(
    ("language", "wording"),
    [
        ("id", ["Kuitansi", "Lima juta satu rupiah", "15 Januari 2027", "bea meterai Rp10.000"]),
        ("en", ["Receipt", "Five million one rupiah", "15 January 2027", "stamp duty"]),
    ],
)
def test_a_receipt_has_the_amount_in_words_and_the_meterai_notice(customer, language, wording):
    name = "PT <b>Á</b> **x** {nb}"
    customer.billing.set_profile(name=name, address="Jl. Satu 1\r\nBandung,\n", language=language)
    for amount_idr in (4_504_505, 4_504_504):
        customer.top_up(amount_idr)
    stamped, plain = (pdf_text(customer.http.get(f"/v1/documents/KW-2027-{n}/pdf")) for n in (1, 2))
    expected = [
        *wording,
        name,
        "Jl. Satu 1, Bandung",
        "Rp4.129.130",
        "Rp495.496",
        "0013121660091000",
    ]
    assert [part for part in expected if part not in stamped] == []
    assert "meterai" not in plain.lower()


@on_sqlite
def test_promotional_credit_goes_first_and_what_is_left_of_it_expires(world, customer):
    customer.top_up(1_000_000)
    credits = f"/v1/admin/orgs/{customer.org_id}/credits"
    for amount_idr, expires_at in ((50_000, None), (100_000, "2027-01-18"), (30_000, "2027-01-17")):
        assert world.admin.post(
            credits, json={"amount_idr": amount_idr, "expires_at": expires_at}
        ).is_success
    assert run(customer, 3600).cost_idr == 74_000
    assert [credit.left_idr for credit in customer.billing.expiring_credits()] == [56_000]
    world.go_to(wib(2027, 1, 18))
    wallet = customer.wallet()
    assert (wallet.balance_idr, wallet.promo_idr, customer.entries()[0].kind) == (
        1_050_000,
        50_000,
        "expiry",
    )
    run(customer, 3600)
    assert (customer.wallet().balance_idr, customer.wallet().promo_idr) == (976_000, 0)
    report = world.finance.report()
    assert (report.revenue_idr, report.promo_spent_idr, report.deferred_revenue_idr) == (
        24_000,
        124_000,
        976_000,
    )
    lasting = next(entry for entry in customer.entries() if entry.amount_idr == 50_000)
    assert world.admin.post(f"{credits}/{lasting.id}/reverse", json={}).status_code == 409
    world.assert_sound()


def test_expiry_leaves_a_running_job_its_hold_and_its_grace_period(world, customer):
    credit = {"amount_idr": 100_000, "expires_at": "2027-01-15 10:01"}
    world.admin.post(f"/v1/admin/orgs/{customer.org_id}/credits", json=credit)
    job_id = customer.start()
    world.go_to(wib(2027, 1, 15, 10, 1))
    assert (customer.wallet().available_idr, customer.job(job_id).state) == (0, "running")
    world.run_for(590, 590)
    world.run_for(50, 5)
    assert customer.reason(job_id) == "insufficient_funds"
    world.assert_sound()


def test_a_refund_comes_back_as_the_money_that_paid(world, customer):
    customer.credit(600)
    customer.top_up(1_000_000)
    reservation = customer.reserve(price_idr=1000)
    world.admin.post(f"/v1/admin/reservations/{reservation.id}/cancel", json={})
    assert customer.wallet().promo_idr == 600
    job_id = customer.start(command="polite")
    world.run_for(60, 60)
    assert customer.wallet().promo_idr == 0
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt")
    world.settle()
    assert (customer.wallet().balance_idr, customer.wallet().promo_idr) == (1_000_600, 600)


def test_only_owners_and_billing_members_handle_money(customer):
    def status(role):
        member = customer.client.add_member(role, role)
        http = customer.world.http(customer.client.create_key(role, member_id=member.id).api_key)
        asked = [http.post(f"/v1/{to}", json={"amount_idr": 1}) for to in ("top-ups", "budgets")]
        asked += map(http.get, ("/v1/billing-profile", "/v1/documents", "/v1/statements/current"))
        return [answer.status_code for answer in asked]

    assert status("billing") == [201, 201, 200, 200, 200]
    assert status("member") == status("viewer") == [403] * 5


TAMPERING = {
    "UPDATE top_ups SET state = 'pending'": "top-ups come to 0",
    "UPDATE sales SET is_open = true": "receivables is 0 in the books",
    "UPDATE wallets SET invoiced_idr = 1": "credit in use is 1",
    "UPDATE wallets SET debt_idr = 1": "has 1 in debt_idr",
    "UPDATE wallets SET promo_idr = 1": "has 1 in promo_idr",
    "INSERT INTO documents SELECT 'x', org_id, sale_id, kind, year, 5, issued_at, content "
    "FROM documents WHERE kind = 'receipt'": "run to 5",
}


def test_check_books_compares_documents_with_the_ledger(world, customer):
    customer.top_up(1000)
    for statement, difference in TAMPERING.items():
        with world.platform.write() as tx:
            tx.execute(text(statement))
            assert difference in "\n".join(reconciliation.check(tx, SYSTEM).differences)
            tx.rollback()
    world.assert_sound()


def test_a_repeated_confirmation_cannot_add_a_reference(world, customer):
    with pytest.raises(ApiError, match="confirmed already, with no reference"):
        world.finance.confirm_top_up(customer.top_up(1000).id, reference="TRF-1")
