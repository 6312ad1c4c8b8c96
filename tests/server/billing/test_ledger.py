from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from gardu.models import FINAL_STATES
from gardu_server.billing import credits as promotions
from gardu_server.billing import ledger
from gardu_server.core.errors import Conflict, InsufficientFunds, Invalid
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import reconciliation
from tests.support.money import run
from tests.support.processes import gardu
from tests.support.world import World

PICK = st.integers(0, 20)


def test_the_ledger_stays_balanced_whatever_happens(new_database):
    reached = set()

    class Ledger(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.world = World(**new_database(), hold_seconds=20, gpus=4)
            self.customers = [self.world.customer(0) for _ in range(2)]
            self.credits = {customer: {} for customer in self.customers}
            self.jobs = []
            for number in (0, 1):
                self.credit(number, 3000)

        @rule(number=st.integers(0, 1), amount_idr=st.integers(1, 5000))
        def credit(self, number, amount_idr):
            customer = self.customers[number]
            self.credits[customer][customer.credit(amount_idr).id] = amount_idr

        @rule(number=st.integers(0, 1), pick=PICK)
        def reverse_a_credit(self, number, pick):
            customer = self.customers[number]
            credits = self.credits[customer]
            entry_id = list(credits)[pick % len(credits)]
            with suppress(Conflict):
                self.world.write(promotions.reverse, SYSTEM, customer.org_id, entry_id, "")
                credits[entry_id] = 0

        @rule(
            number=st.integers(0, 1),
            nodes=st.integers(1, 2),
            gpus=st.integers(1, 3),
            cap=st.none() | st.integers(1, 2000),
        )
        def submit(self, number, nodes, gpus, cap):
            customer = self.customers[number]
            with suppress(InsufficientFunds, Invalid):
                job_id = customer.start(
                    nodes=nodes, gpus_per_node=gpus, max_cost_idr=cap, grace_period=3, retries=1
                )
                self.jobs.append((customer, job_id))

        @rule(seconds=st.sampled_from([0.3, 1, 7.5, 200]))
        def wait(self, seconds):
            self.world.run_for(seconds, seconds)

        @rule(pick=PICK, exit_code=st.sampled_from([0, 1, None]))
        def end_a_job(self, pick, exit_code):
            if self.jobs:
                customer, job_id = self.jobs[pick % len(self.jobs)]
                if exit_code is None:
                    customer.cancel(job_id)
                else:
                    self.world.finish(job_id, exit_code)

        @invariant()
        def every_rupiah_adds_up(self):
            for customer in self.customers:
                jobs = [owner.job(job_id) for owner, job_id in self.jobs if owner is customer]
                paid_idr = sum(job.cost_idr - job.refunded_idr for job in jobs)
                wallet, entries = customer.wallet(), customer.entries()
                assert wallet.balance_idr == sum(self.credits[customer].values()) - paid_idr
                assert wallet.balance_idr == sum(entry.amount_idr for entry in entries)
                assert 0 <= wallet.held_idr <= wallet.balance_idr
                assert wallet.held_idr == 0 or any(job.state not in FINAL_STATES for job in jobs)
                assert all(
                    job.cost_idr - job.refunded_idr <= (job.max_cost_idr or 10**9) for job in jobs
                )
                reached.update(entry.kind for entry in entries)
            self.world.assert_sound()

        def teardown(self):
            self.world.close()

    # The search's examples change with the source, so one run by hand reaches each kind of entry.
    scripted = Ledger()
    try:
        scripted.submit(0, nodes=1, gpus=3, cap=None)
        scripted.wait(200)
        scripted.reverse_a_credit(1, pick=0)
        scripted.every_rupiah_adds_up()
    finally:
        scripted.teardown()
    assert reached >= {"credit", "reversal", "usage", "write_off"}
    run_state_machine_as_test(Ledger, settings=settings(max_examples=4, stateful_step_count=25))


def test_a_cause_is_posted_once_and_never_with_other_contents(world):
    customer = world.customer(100)

    def post(amount_idr):
        entry = customer.org_id, ledger.Kind.USAGE, amount_idr
        return world.write(ledger.post, *entry, cause="same", promo_idr=amount_idr)

    assert post(30).id == post(30).id
    with pytest.raises(ledger.LedgerError, match="other contents"):
        post(31)
    assert customer.wallet().balance_idr == 70


def test_a_wallet_cannot_be_overdrawn(world):
    customer = world.customer(100)
    with pytest.raises(ledger.LedgerError, match="overdraw"):
        world.write(ledger.post, customer.org_id, ledger.Kind.USAGE, 101, cause="too much")


@pytest.fixture
def billed(world):
    customer = world.customer()
    job_id = customer.start()
    world.run_for(3)
    world.finish(job_id)
    return world


def execute(world, statement):
    world.write(lambda tx: tx.execute(text(statement)))


def test_the_database_refuses_to_edit_the_record(billed):
    for table in ("ledger", "audit_log", "usage_records"):
        for statement in (f"UPDATE {table} SET org_id = org_id", f"DELETE FROM {table}"):
            with pytest.raises(DBAPIError, match="append-only"):
                execute(billed, statement)


TAMPERING = {
    "UPDATE wallets SET balance_idr = balance_idr + 1": "the wallet has",
    "UPDATE meters SET cost_idr = cost_idr + 1": "cost on the meter",
    "UPDATE meters SET refunded_idr = 1": "refund on the meter",
    "UPDATE jobs SET price_idr_per_gpu_hour = 1": "cost in the ledger",
    "UPDATE attempts SET ended_at = started_at": "seconds on the meter",
    "INSERT INTO holds SELECT attempt_id, org_id, 5 FROM meters": "number of holds",
    "INSERT INTO usage_records SELECT attempt_id, 9, 10, org_id, 0, 1, 20, 0 FROM meters": "skip",
}


def test_check_books_finds_each_kind_of_difference(billed):
    billed.assert_sound()
    for statement, difference in TAMPERING.items():
        with billed.platform.write() as tx:
            tx.execute(text(statement))
            assert difference in "\n".join(reconciliation.check(tx, SYSTEM).differences)
            tx.rollback()
    billed.assert_sound()


def test_check_books_exits_non_zero_on_a_difference(billed):
    places = billed.platform.settings
    env = {"GARDU_DATA_DIR": places.data_dir, "GARDU_DATABASE_URL": places.database_url or ""}
    execute(billed, "UPDATE wallets SET balance_idr = 1")
    checked = gardu("admin", "check-books", **env)
    assert (checked.returncode, "the wallet has 1 in" in checked.stdout) == (1, True)


def test_the_platforms_notes_are_translated_and_a_persons_and_old_ones_are_not(world):
    customer = world.customer(0)
    world.write(promotions.grant, SYSTEM, customer.org_id, 50_000, "Shared models")
    run(customer, 1)
    execute(
        world,
        "INSERT INTO ledger (id, org_id, number, cause, kind, debit, credit, amount_idr, promo_idr,"
        " balance_after_idr, note, at, counts_at) SELECT 'old', org_id, 9, 'old', kind, debit,"
        " credit, 1, 0, 0, '9 GPU-seconds of cpu', at, at FROM ledger WHERE kind = 'usage'",
    )

    def notes(language):
        answer = customer.http.get("/v1/wallet/entries", headers={"Accept-Language": language})
        return [entry["note"] for entry in answer.json()["items"]]

    assert notes("en") == ["9 GPU-seconds of cpu", "1 GPU-seconds of cpu", "Shared models"]
    assert notes("id") == ["9 GPU-seconds of cpu", "1 detik-GPU cpu", "Shared models"]
