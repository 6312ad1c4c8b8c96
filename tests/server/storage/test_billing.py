from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import reconciliation
from gardu_server.storage.volumes.billing import charge_due

MIDNIGHT = datetime(2027, 1, 14, 17, tzinfo=UTC)  # In Jakarta.
PRICE_IDR = 10**9  # A rupiah for each byte-month.


@pytest.fixture
def world(new_world):
    return new_world(start=MIDNIGHT, storage_price_idr_per_gb_month=PRICE_IDR)


def storing(world, size_bytes, credit_idr=1_000_000):
    customer = world.customer(credit_idr)
    customer.volumes.create("data")
    customer.put("data", "a", bytes(size_bytes)).raise_for_status()
    return customer


def wait(world, **time):
    world.now += timedelta(**time)
    charge_due(world.platform)
    charge_due(world.platform)


def paid_idr(customer):
    return [-entry.amount_idr for entry in reversed(customer.entries()) if entry.kind == "storage"]


def test_a_month_costs_the_price_however_the_days_round(world):
    daily = storing(world, 1000)
    for _ in range(30):
        wait(world, days=1)
    assert (sum(paid_idr(daily)), paid_idr(daily)[:3]) == (1000, [33, 33, 34])
    at_once = storing(world, 1000)
    wait(world, days=30)
    assert paid_idr(at_once) == [1000]
    assert len(list(at_once.volumes.charges())) == 30
    world.assert_sound()


def test_bytes_count_for_the_seconds_that_they_were_kept(world):
    customer = storing(world, 3000)
    customer.put("data", "copy", bytes(3000))
    customer.volumes.snapshot("data", "kept")
    customer.volumes.remove("data", "")
    wait(world, hours=6)
    customer.volumes.delete_snapshot("data", "kept")
    wait(world, days=5)
    [charge] = customer.volumes.charges()
    assert (charge.byte_seconds, charge.cost_idr) == (3000 * 6 * 3600, 25)
    assert (charge.started_at, charge.ended_at) == (MIDNIGHT, MIDNIGHT + timedelta(days=1))
    assert paid_idr(customer) == [25]


def test_an_empty_wallet_owes_and_keeps_its_data(world):
    customer = storing(world, 3000, credit_idr=250)
    wait(world, days=4)
    assert (customer.wallet().balance_idr, customer.volumes.usage().owed_idr) == (0, 150)
    assert customer.put("data", "more", b"x").status_code == 402
    assert customer.contents("data") == {"a": bytes(3000)}
    world.assert_sound()
    customer.credit(1000)
    wait(world, minutes=1)
    assert (paid_idr(customer), customer.volumes.usage().owed_idr) == ([250, 150], 0)
    world.assert_sound()


def test_it_never_takes_what_a_job_holds(world):
    customer = storing(world, 30_000, credit_idr=13_000)
    customer.start()
    wallet = customer.wallet()
    wait(world, days=1)
    assert 0 < wallet.available_idr < 1000
    assert paid_idr(customer) == [wallet.available_idr]


def test_check_books_notices_a_wrong_count(world):
    storing(world, 1000)
    wait(world, days=1)
    change = text("UPDATE storage_accounts SET stored_bytes = 999, owed_idr = 1")
    world.write(lambda tx: tx.execute(change))
    assert len(world.read(reconciliation.check, SYSTEM).differences) == 2
