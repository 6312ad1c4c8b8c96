import pytest

from gardu.cli.stack_groups import compare, describe
from gardu.protocol.inspection import Frame, PythonProcess, Stacks, Thread


def process(rank, functions, pid=None):
    """A thread for each letter, the main one first."""
    threads = [
        Thread(name=f"Thread-{rank}", frames=[Frame(function=name, file="t.py", line=1)])
        for name in functions
    ]
    return PythonProcess(pid=pid or 100 + rank, rank=rank, threads=threads)


def ending(*answers):
    return describe(compare("job_1", dict(enumerate(answers)))).rpartition("\n\n")[2]


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ("axy ayx axxy", "All 3 ranks agree."),
        ("a a b", "The odd one is rank 2 on node 0."),
        ("ax a b", "The odd one is rank 2 on node 0."),
        ("b c a a a", "The odd ones are ranks 0-1 on node 0."),
        ("a a b b", "No majority of the 4 ranks agrees."),
        ("ax ay ax", "The main threads agree, and other threads differ. The odd one is rank 1"),
        ("a", "There is no other stack to compare it with."),
    ],
)
def test_the_odd_ones_differ_from_a_majority(ranks, verdict):
    processes = [process(rank, functions) for rank, functions in enumerate(ranks.split())]
    assert ending(Stacks(processes=processes)).startswith(verdict)


def test_what_was_not_read_is_named_and_does_not_count_as_agreeing():
    unreadable = PythonProcess(pid=9, rank=None, problem="no\x1b[2J\nway\u202e")
    first = Stacks(processes=[process(None, "a", 7), process(None, "a", 8), unreadable], left_out=3)
    assert ending(first, "it did not answer", Stacks(processes=[])).splitlines() == [
        "Process 9 on node 0 cannot be read: no\ufffd[2J\ufffdway\ufffd",
        "Node 0: 3 more Python processes were not read",
        "Node 1: it did not answer",
        "Node 2: it has no Python process",
        "All 2 processes that were read agree.",
    ]
