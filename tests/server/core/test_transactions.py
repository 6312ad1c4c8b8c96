from gardu_server.core.paging import PageRequest
from gardu_server.identity import audit
from gardu_server.identity.permissions import SYSTEM


def subjects(tx):
    entries = audit.list_all(tx, SYSTEM, None, PageRequest(50)).items
    return {entry.subject for entry in entries if entry.action == "test.appended"}


def append(tx, subject):
    audit.record(tx, "system", "test.appended", None, subject)


def test_an_appended_row_is_seen_at_once_and_goes_with_its_transaction(world):
    with world.platform.write() as tx:
        append(tx, "flushed")
        assert subjects(tx) == {"flushed"}
        append(tx, "not flushed")
        tx.rollback()
        append(tx, "committed")
    assert world.read(subjects) == {"committed"}
