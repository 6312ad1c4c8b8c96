import os
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gardu.protocol.agent import Milestones
from gardu_agent.attempts.progress import ProgressFile
from gardu_agent.connection.reporter import next_log_piece
from gardu_agent.supervisor.log_writer import Log


def logged(path, chunks, prefix=b"", limit_bytes=10**6, tail_bytes=20):
    path.unlink(missing_ok=True)
    log = Log(str(path), prefix, limit_bytes, tail_bytes, [])
    for chunk in filter(None, chunks):
        log.write(chunk)
    log.close()
    return path.read_bytes()


@given(cuts=st.lists(st.integers(0, 20), max_size=5))
def test_each_line_gets_one_prefix_however_the_output_is_cut(tmp_path, cuts):
    output = b"one\r\n\nbar 1\rbar 2\nend"
    edges = [0, *sorted(cuts), len(output)]
    chunks = [output[start:end] for start, end in pairwise(edges)]
    assert logged(tmp_path / "log", chunks, b"> ") == b"> one\r\n> \n> bar 1\r> bar 2\n> end\n"


def test_past_the_limit_the_first_and_last_lines_are_kept(tmp_path):
    lines = [f"line {n:03}\n".encode() for n in range(100)]
    assert logged(tmp_path / "log", [b"".join(lines)], limit_bytes=18).decode().splitlines() == [
        "line 000",
        "line 001",
        "[gardu] The log limit is reached. The last lines follow at the end.",
        f"[gardu] {96 * 9} bytes were left out here.",
        "line 098",
        "line 099",
    ]


def test_pieces_are_whole_lines_and_never_split_a_character(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"bad \xff\nunfinished")
    assert next_log_piece(log, 0, is_complete=False) == ("bad \ufffd\n", 6)
    assert next_log_piece(log, 6, is_complete=False) == ("", 6)
    assert next_log_piece(log, 6, is_complete=True) == ("unfinished", 16)
    log.write_text("€" * 50_000)
    first, offset = next_log_piece(log, 0, is_complete=True)
    assert first + next_log_piece(log, offset, is_complete=True)[0] == "€" * 50_000


def test_progress_is_the_latest_line_with_a_step(tmp_path):
    file = tmp_path / "progress"
    junk = [
        '{"checkpoint": "a"}',
        "text",
        "[1]",
        '{"step": "x"}',
        '{"step": 3, "a": "\\ud800"}',
        '{"step": 9',
    ]
    file.write_text("\n".join(['{"step": 1}', '{"step": 2, "loss": NaN}', *junk]))
    progress = ProgressFile(file)
    progress.refresh(0)
    assert progress.latest == {"step": 2, "loss": None, "non_finite": {"loss": "NaN"}}


def test_only_a_new_step_is_progress_and_a_snapshot_is_dated_by_its_age(tmp_path):
    file, progress = tmp_path / "progress", ProgressFile(tmp_path / "progress")
    written = {
        1000: '{"step": 1}\n{"ste',
        2000: 'p": 2}\n',
        3000: '{"step": 2}\n{"checkpoint": "a", "age_seconds": 0.5, "stall_seconds": 0.1}',
        4000: '\n{"checkpoint": "b", "age_seconds": 1e9, "stall_seconds": -5}\n',
    }
    for elapsed_ms, text in written.items():
        with file.open("a") as appending:
            appending.write(text)
        progress.refresh(elapsed_ms)
    assert progress.milestones == Milestones(
        first_step_ms=1000, last_step_ms=2000, snapshot_ms=2500, stalled_ms=100
    )
    adopted = ProgressFile(file)
    adopted.refresh(9000, is_backlog=True)
    assert (adopted.milestones.last_step_ms, adopted.milestones.snapshot_ms) == (9000, None)


def test_a_progress_file_swapped_for_a_pipe_or_a_link_is_not_read(tmp_path):
    (tmp_path / "secret").write_text('{"step": 1}\n')
    (tmp_path / "link").symlink_to("secret")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "pipe"):
        progress = ProgressFile(tmp_path / name)
        progress.refresh(0)
        assert progress.latest is None
