"""A log's last lines, and one node's."""

from datetime import timedelta

import pytest

from gardu import ApiError
from gardu_server.jobs import cleanup, log_reader, logs
from gardu_server.jobs.log_reader import NodeFilter
from tests.support.recovery import on_sqlite

LINES = [
    "[node 0] é\n",
    "[node 1] [node 0] not its\r\n",
    "[gardu] Attempt 2\n",
    "[node 0] 10%\r",
    "[node 0] 20%\r\n",
    "[node 1] \n",
    f"[node 0] {'long ' * 30}\n",
    "[node 10] other\n",
]


def of_node(node):
    starts = "" if node is None else (f"[node {node}] ", "[gardu] ")
    return [line for line in LINES if line.startswith(starts)]


@pytest.mark.parametrize("node", [0, 1])
def test_a_nodes_lines_are_found_wherever_the_log_is_cut(node):
    whole = "".join(LINES).encode()
    for size in range(1, 40):
        lines = NodeFilter(node)
        kept = b"".join(lines.feed(whole[at : at + size]) for at in range(0, len(whole), size))
        assert kept.decode() == "".join(of_node(node)), size


@on_sqlite
def test_tail_and_node_agree_in_the_database_and_in_the_archive(world, monkeypatch):
    monkeypatch.setattr(log_reader, "_FIRST_WINDOW_BYTES", 3)
    customer = world.customer()
    job_id = customer.start(nodes=2)
    for line in LINES:
        world.nodes[0].print(job_id, line)

    def check():
        for node, tail in (None, 0), (None, 1), (None, 5), (None, 99), (0, 2), (1, 2), (1, 3):
            read = "".join(customer.client.logs(job_id, node=node, tail=tail))
            assert read == "".join(of_node(node)[-tail:] if tail else []), (node, tail)
        skipped = "".join(customer.client.logs(job_id, node=1, offset=4))
        assert skipped == "".join(of_node(1))[4:]

    check()
    world.finish(job_id)
    world.now += timedelta(seconds=600)
    cleanup.archive_logs(world.platform)
    assert customer.log(job_id) == ""
    check()
    with pytest.raises(ApiError, match="nodes 0 to 1"):
        list(customer.client.logs(job_id, node=2))


@on_sqlite
def test_a_tail_reads_only_the_end_of_a_large_log(world, monkeypatch):
    customer = world.customer()
    job_id = customer.start()
    for number in range(20):
        world.nodes[0].print(job_id, f"{number:99}\n" * 1000)
    starts, read_next = [], logs.read_next
    monkeypatch.setattr(logs, "read_next", lambda *how: starts.append(how[-1]) or read_next(*how))
    assert "".join(customer.client.logs(job_id, tail=2, node=0)) == f"{19:99}\n" * 2
    assert min(starts) > 1_900_000


@on_sqlite
def test_a_followed_tail_goes_on_with_no_line_lost_or_repeated(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    world.nodes[0].print(job_id, "[node 1] a\n[node 1] b\n[node 0] c\n")
    following = customer.client.logs(job_id, follow=True, tail=1, node=1)
    first = next(following)
    world.nodes[0].print(job_id, "[node 0] d\n[node 1] e\n[node 1] f\n")
    world.finish(job_id)
    # After the job's end, the client asks once more for what it may have missed.
    assert first + "".join(following) == "[node 1] b\n[node 1] e\n[node 1] f\n"
