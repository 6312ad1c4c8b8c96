"""Top-ups through Midtrans, over HTTP against a stand-in."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import permutations

import pytest

from gardu import ApiError
from gardu_server.finance.payments import checkout
from gardu_server.finance.payments import midtrans as client
from tests.support.dashboard import add_person, signed_in
from tests.support.midtrans import SERVER_KEY, Midtrans, serving
from tests.support.money import SELLER, run
from tests.support.recovery import on_sqlite

NOTIFICATIONS = "/v1/gateways/midtrans/notifications"


@pytest.fixture
def midtrans():
    return Midtrans()


@pytest.fixture
def world(new_world, midtrans):
    with serving(midtrans.answer) as url:
        world = new_world(**SELLER, midtrans_server_key=SERVER_KEY, midtrans_environment=url)
        yield world
        world.assert_sound()


@pytest.fixture
def notify(world, midtrans):
    """Send a notification as it is given, or a transaction's as it stands."""
    http = world.http(None)

    def send(what):
        body = midtrans.notification(what) if isinstance(what, str) else what
        return http.post(NOTIFICATIONS, json=body).status_code

    return send


@pytest.fixture
def order(customer):
    return customer.billing.create_top_up(1_000_000).id


def poll(world, **later):
    world.now += timedelta(**later)
    checkout.poll_due(world.platform)


def state_of(customer, top_up_id):
    top_up = customer.billing.top_up(top_up_id)
    return top_up.state, top_up.reason, top_up.payment_url is not None


def moved(customer):
    return [(entry.kind, entry.amount_idr) for entry in reversed(customer.entries())]


def test_the_order_offers_what_was_asked_and_qris_only_within_its_limit(customer, midtrans):
    def offered(amount_idr, method=None):
        top_up = customer.billing.create_top_up(amount_idr, method=method)
        assert top_up.payment_url.startswith("https://pay.example.com/")
        assert midtrans.orders[top_up.id]["transaction_details"]["gross_amount"] == top_up.total_idr
        return set(midtrans.orders[top_up.id]["enabled_payments"])

    assert offered(9_009_009) - offered(9_009_010) == {"other_qris"} == offered(9_009_009, "qris")
    assert (
        offered(1000)
        > offered(1000, "e_wallet") | offered(1000, "virtual_account")
        > {"gopay", "bca_va"}
    )
    with pytest.raises(ApiError, match=r"top up Rp9\.009\.009 or less"):
        offered(9_009_010, "qris")
    assert customer.billing.create_top_up(1, method="bank_transfer").payment_url is None


def test_an_outage_at_checkout_is_a_503_and_the_retry_is_the_same_top_up(customer, midtrans):
    def ask():
        return customer.http.post(
            "/v1/top-ups", json={"amount_idr": 5000}, headers={"Idempotency-Key": "k"}
        )

    midtrans.is_down = True
    assert ask().status_code == 503
    midtrans.is_down = False
    assert ask().json()["payment_url"] == ask().json()["payment_url"] is not None
    assert [top_up.state for top_up in customer.billing.top_ups()] == ["pending"]


def test_doubled_notifications_credit_once(world, customer, midtrans, notify, order):
    paid = midtrans.attempt(order)
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(notify, [paid] * 6)) == {200}
    poll(world, minutes=1)
    assert moved(customer) == [("top_up", 1_000_000)]
    assert [d.settlement.reference for d in customer.billing.documents(kind="receipt")] == [paid]
    with pytest.raises(ApiError, match="only the gateway confirms"):
        world.finance.confirm_top_up(order)


@on_sqlite
def test_denials_and_a_success_credit_once_in_any_order(customer, midtrans, notify):
    for count, sequence in enumerate(permutations(range(3)), 1):
        order = customer.billing.create_top_up(1000).id
        denied, paid = midtrans.attempt(order, "deny"), midtrans.attempt(order, "pending")
        sent = [midtrans.notification(denied), midtrans.notification(paid)]
        midtrans.move(paid, "settlement")
        sent.append(midtrans.notification(paid))
        assert [notify(sent[number]) for number in sequence] == [200] * 3
        assert moved(customer) == [("top_up", 1000)] * count


def test_a_forged_notification_credits_nothing(customer, midtrans, notify, order):
    waiting = midtrans.notification(midtrans.attempt(order, "pending"))
    claim = {"transaction_status": "settlement"}
    wrong = [
        {"status_code": "200"},
        {"signature_key": "0" * 128},
        {"signature_key": None},
        {"signature_key": "é"},
        {"gross_amount": 1},
    ]
    assert {notify(waiting | claim | change) for change in wrong} == {notify({})} == {401}
    # The status and the transaction are not signed.
    cheap = midtrans.attempt(customer.billing.create_top_up(1).id)
    for change in ({}, {"transaction_id": cheap}, {"transaction_id": "../../x"}):
        assert notify(waiting | claim | change) == 200
    assert moved(customer) == []


@pytest.mark.parametrize(
    "odd",
    [
        {"currency": "USD"},
        {"fraud_status": "challenge"},
        {"status_code": "201"},
        {"transaction_status": "authorize"},
    ],
)
def test_a_payment_that_is_not_sure_or_not_in_rupiah_credits_nothing(
    customer, midtrans, notify, order, odd
):
    assert (notify(midtrans.attempt(order, "capture", **odd)), moved(customer)) == (200, [])


def test_a_missing_notification_is_made_up_for_by_polling(world, customer, midtrans, notify, order):
    poll(world, minutes=1)
    paid = midtrans.attempt(order)
    midtrans.is_down = True
    assert notify(paid) == 503
    poll(world, minutes=1)
    assert moved(customer) == []
    midtrans.is_down = False
    poll(world, minutes=1)
    assert moved(customer) == [("top_up", 1_000_000)]
    midtrans.move(paid, "deny")
    poll(world, minutes=5)
    assert customer.billing.top_up(order).state == "reversed"


def test_a_late_payment_of_an_expired_order_is_credited(world, customer, midtrans, notify, order):
    poll(world, days=8)
    assert (customer.billing.top_up(order).state, customer.billing.top_up(order).payment_url) == (
        "expired",
        None,
    )
    paid = midtrans.attempt(order)
    poll(world, days=1)
    assert moved(customer) == []
    notify(paid)
    assert (moved(customer), customer.billing.top_up(order).state) == (
        [("top_up", 1_000_000)],
        "paid",
    )


def test_an_answer_that_was_overtaken_undoes_nothing(customer, midtrans, notify, order):
    late = midtrans.attempt(order, "expire")
    midtrans.after_reading = lambda: (midtrans.move(late, "settlement"), notify(late))
    notify(late)
    assert moved(customer) == [("top_up", 1_000_000)]


@pytest.mark.parametrize(
    ("then", "balance_idr"), [("settlement", 1_000_000), ("cancel", 0), ("chargeback", 0)]
)
def test_a_capture_is_settled_or_undone(customer, midtrans, notify, order, then, balance_idr):
    paid = midtrans.attempt(order, "capture", fraud_status="accept")
    notify(paid)
    midtrans.move(paid, then)
    assert (notify(paid), notify(paid), customer.wallet().balance_idr) == (200, 200, balance_idr)
    assert customer.wallet().suspension is None


def test_partial_refunds_are_debited_once_each_with_their_ppn(
    world, customer, midtrans, notify, order
):
    paid = midtrans.attempt(order)
    for status, refunded in (
        ("partial_refund", "111000.00"),
        ("partial_refund", "333000.00"),
        ("refund", "1110000.00"),
    ):
        midtrans.move(paid, status, refund_amount=refunded)
        assert notify(paid) == notify(paid) == 200
    assert [amount for _, amount in moved(customer)] == [1_000_000, -100_000, -200_000, -700_000]
    assert [note.ppn_idr for note in customer.billing.documents(kind="credit_note")] == [
        77_000,
        22_000,
        11_000,
    ]
    assert world.finance.report().ppn_owed_idr == 0


def test_a_second_payment_of_one_order_is_a_top_up_of_its_own(
    world, customer, midtrans, notify, order
):
    first, second = midtrans.attempt(order), midtrans.attempt(order)
    assert [notify(paid) for paid in (first, second, second, first)] == [200] * 4
    assert moved(customer) == [("top_up", 1_000_000)] * 2
    midtrans.move(second, "deny")
    poll(world, minutes=1)
    assert [top_up.state for top_up in customer.billing.top_ups()] == ["reversed", "paid"]
    assert customer.wallet().balance_idr == 1_000_000


@pytest.mark.parametrize(
    ("gross", "amount_idr"), [("111000.00", 100_000), ("2220000.00", 2_000_000)]
)
def test_a_payment_of_another_amount_is_credited_for_what_it_buys(
    customer, midtrans, notify, order, gross, amount_idr
):
    paid = midtrans.attempt(order, gross_amount=gross)
    assert (notify(paid), notify(paid), moved(customer)) == (200, 200, [("top_up", amount_idr)])
    [receipt] = customer.billing.documents(kind="receipt")
    assert f"{receipt.total_idr}.00" == gross
    assert state_of(customer, order) == ("cancelled", "other_amount", False)
    midtrans.move(paid, "refund")
    assert (notify(paid), customer.wallet().balance_idr) == (200, 0)


def test_the_sandboxs_money_is_promotional_and_takes_no_invoice_number(
    world, customer, midtrans, notify, monkeypatch
):
    settings = world.platform.settings
    monkeypatch.setitem(client._HOSTS, "sandbox", [settings.midtrans_environment] * 2)
    world.platform.settings = settings.model_copy(update={"midtrans_environment": "sandbox"})
    order = customer.billing.create_top_up(1_000_000).id
    paid = midtrans.attempt(order)
    assert (notify(paid), notify(paid), moved(customer)) == (200, 200, [("credit", 1_000_000)])
    assert (state_of(customer, order), list(customer.billing.documents())) == (
        ("paid", None, False),
        [],
    )
    run(customer, 3600)
    report = world.finance.report()
    assert (report.revenue_idr, report.deferred_revenue_idr, report.ppn_owed_idr) == (0, 0, 0)


@pytest.mark.parametrize(
    ("status", "is_notified", "expected"),
    [
        ("deny", True, ("cancelled", "denied", True)),
        ("failure", False, ("cancelled", "failed", True)),
        ("cancel", False, ("cancelled", "cancelled", True)),
        ("expire", True, ("expired", "expired", False)),
    ],
)
def test_a_try_that_fails_ends_the_wait_and_a_later_payment_is_credited(
    world, customer, midtrans, notify, order, status, expected, is_notified
):
    def learn(transaction_id):
        return notify(transaction_id) if is_notified else poll(world, minutes=5)

    learn(midtrans.attempt(order, status))
    assert state_of(customer, order) == expected
    learn(midtrans.attempt(order))
    assert (state_of(customer, order), moved(customer)) == (
        ("paid", None, False),
        [("top_up", 1_000_000)],
    )


@on_sqlite
def test_a_top_up_follows_its_latest_try_until_the_customer_cancels_it(
    world, customer, midtrans, notify, order
):
    denied = midtrans.attempt(order, "deny")
    notify(denied)
    page = signed_in(world, add_person(world, customer, "billing")).get(f"/billing/top-ups/{order}")
    assert "The payment was denied. Try to pay again" in page.text
    waiting = midtrans.attempt(order, "pending")
    for transaction_id in (waiting, denied):
        notify(transaction_id)
        assert state_of(customer, order) == ("pending", None, True)
    customer.http.post(f"/v1/top-ups/{order}/cancel")
    notify(waiting)
    assert state_of(customer, order) == ("cancelled", None, False)


@pytest.mark.parametrize(
    "change", [{"midtrans_server_key": "wrong"}, {"midtrans_server_key": None}]
)
def test_a_page_that_nobody_opened_expires_with_no_word_from_the_gateway(
    world, customer, midtrans, order, change
):
    assert midtrans.orders[order]["page_expiry"] == {"unit": "minutes", "duration": 1440}
    world.platform.settings = world.platform.settings.model_copy(update=change)
    poll(world, hours=23, minutes=59)
    assert state_of(customer, order) == ("pending", None, True)
    poll(world, minutes=1)
    assert state_of(customer, order) == ("expired", "expired", False)


def test_an_order_that_the_gateway_refuses_does_not_wait_for_payment(world, customer):
    wrong = {"midtrans_server_key": "wrong"}
    world.platform.settings = world.platform.settings.model_copy(update=wrong)
    refused = customer.http.post("/v1/top-ups", json={"amount_idr": 5000})
    assert "refused the order with HTTP 401" in refused.json()["detail"]
    [top_up] = customer.billing.top_ups()
    assert state_of(customer, top_up.id) == ("cancelled", "no_page", False)


def test_a_reversal_of_spent_money_is_a_debt_that_suspends(
    world, customer, midtrans, notify, order
):
    paid = midtrans.attempt(order)
    notify(paid)
    run(customer, 3600)
    running = customer.start(nodes=2, gpus_per_node=8)
    waiting = customer.start()
    midtrans.move(paid, "deny")
    notify(paid)
    world.assert_sound()
    world.run_for(35, 5)
    wallet = customer.wallet()
    assert (wallet.balance_idr, wallet.debt_idr, wallet.suspension.code) == (0, 74_000, "debt")
    assert [(customer.job(id_).state, customer.reason(id_)) for id_ in (running, waiting)] == [
        ("failed", "suspended"),
        ("queued", "suspended"),
    ]
    assert world.finance.report().receivable_idr == 74_000
    customer.credit(500_000)  # Promotional credit pays no debt.
    refused = customer.http.post("/v1/jobs", json={"command": "x"})
    assert (refused.status_code, refused.json()["code"]) == (403, "suspended")
    assert "Top up Rp74.000" in refused.json()["detail"]

    customer.top_up(70_000)
    assert (customer.wallet().debt_idr, customer.wallet().balance_idr) == (4000, 500_000)
    assert world.finance.forgive_debt(customer.org_id).suspension is None
    world.settle()
    assert customer.job(waiting).state == "running"
