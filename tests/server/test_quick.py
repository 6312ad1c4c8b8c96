"""Quick statements give what the session would, whatever the transaction has pending."""

from datetime import timedelta

import pytest
from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import IntegrityError

from gardu_server.accounts.models import Org
from gardu_server.core.quick import Quick, insertion
from gardu_server.jobs.models import Job

CHOSEN = select(Job.__table__).where(Job.id.in_(bindparam("ids", expanding=True))).order_by(Job.id)
NAMES = Quick(select(Org.name).order_by(Org.name), is_steady=True)


def test_values_come_back_as_the_session_gives_them_for_any_length_of_list(world):
    customer, quick = world.customer(), Quick(CHOSEN)
    ids = [customer.submit(labels={"a": "%s ? :b é"}, exclusive=n == 2) for n in range(5)]
    with world.platform.read() as tx:
        for count in range(6):
            expected = tx.execute(CHOSEN, {"ids": ids[:count]}).all()
            assert tx.rows(quick, ids=ids[:count]) == list(map(tuple, expected))
            assert len(expected) == count


def test_a_steady_query_sees_every_kind_of_write_of_its_own_transaction(world):
    with world.platform.write() as tx:
        row = {"created_at": tx.now - timedelta(days=1), "erased_at": None}
        writes = {
            "a": lambda: tx.add(Org(id="a", name="a", **row)),
            "ab": lambda: tx.append(Org, id="b", name="b", **row),
            "abc": lambda: tx.run(insertion(Org), id="c", name="c", **row),
            "abcd": lambda: tx.insert_if_absent(Org, id="d", name="d", **row),
            "bcde": lambda: setattr(tx.get_one(Org, "a"), "name", "e"),
            "cdef": lambda: tx.change(update(Org).filter_by(id="b").values(name="f")),
            "def": lambda: tx.delete(tx.get_one(Org, "c")),
        }
        for expected, write in writes.items():
            write()
            assert "".join(name for (name,) in tx.rows(NAMES)) == expected


def test_a_failure_is_sqlalchemys_and_undoes_the_transaction(world):
    def add_twice(tx):
        for _ in range(2):
            tx.append(Org, id="a", name="private", created_at=tx.now)

    with pytest.raises(IntegrityError) as failure:
        world.write(add_twice)
    assert "private" not in str(failure.value)
    assert world.read(lambda tx: tx.rows(NAMES)) == []
