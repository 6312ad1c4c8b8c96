"""What the agent makes of progress lines, and of event files that real writers have written."""

import asyncio
import json
import math
import os
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from gardu.curves import MOST_METRICS, MOST_POINTS
from gardu.protocol.agent import AttemptReport, Condition, Metrics, Phase
from gardu_agent.attempts.metrics.collector import Collector, pass_over_earlier_files
from gardu_agent.connection.reporter import Reporter
from gardu_agent.storage.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    made = Workspace(tmp_path / "attempt")
    made.create()
    yield made
    made.remove()


@pytest.fixture
def collector(workspace):
    return Collector("attempt", workspace, None)


def append(workspace, *lines):
    with workspace.progress_file.open("a") as file:
        file.writelines(f"{one if isinstance(one, str) else json.dumps(one)}\n" for one in lines)


def curves(collector, is_last=True):
    """As the server gets them."""
    collector.read(is_last=is_last)
    sent = collector.latest
    return Metrics.model_validate_json(sent.model_dump_json()).curves if sent else {}


def points(collector):
    return {name: curve.points for name, curve in curves(collector).items()}


def log_scalars(folder, tag, *values, **options):
    with SummaryWriter(folder) as writer:
        for step, value in enumerate(values):
            writer.add_scalar(tag, value, step, **options)
    return max(folder.glob("*tfevents*"), key=lambda file: file.stat().st_mtime_ns)


def test_any_number_in_a_line_is_a_metric(workspace, collector):
    append(
        workspace,
        {"setup_seconds": 4},
        {"step": 1, "loss": 2, "note": "3", "done": True, "each": [1], "none": None},
        {"step": 1, "tokens_per_s": 9, "eval": {"acc": 0.5}},
        {"step": 2, "last_logged": {"step": 1, "loss": 2}, "summary": {"shape": {"layers": 2}}},
        {"checkpoint": "a", "age_seconds": 1, "stall_seconds": 1},
        {"score": 7},
        *[{"step": 10**400, "loss": 1}, {"step": 3, "loss": 10**400}, {"step": 1e30, "loss": 1}],
        *["[1]", "not JSON", '{"step": NaN, "loss": 1}'],
    )
    assert points(collector) == {
        "setup_seconds": [(1, 4)],
        "loss": [(1, 2)],
        "tokens_per_s": [(1, 9)],
        "eval/acc": [(1, 0.5)],
        "score": [(2, 7)],
    }


def test_a_flood_is_read_in_rounds_and_thinned_around_what_matters(workspace, collector):
    odd = {401: math.nan, 403: -1, 777: 99, 19_999: math.inf}
    append(workspace, *({"step": n, "loss": odd.get(n, 0.5)} for n in range(20_000)))
    assert 0 < curves(collector, is_last=False)["loss"].points[-1][0] < 19_999
    loss = curves(collector)["loss"]
    notable = [(401, "NaN"), (403, -1), (777, 99), (19_999, "Infinity")]
    assert loss.points == sorted([*((n, 0.5) for n in range(0, 20_000, 256)), *notable])
    assert (loss.least, loss.greatest) == ((403, -1), (777, 99))


def test_an_endless_line_and_a_huge_file_do_not_hide_the_last_value(workspace, collector):
    os.truncate(workspace.progress_file, 2**36)
    append(workspace, "", {"step": 1, "loss": 2})
    assert points(collector) == {"loss": [(1, 2)]}


def test_a_file_that_is_rewritten_for_each_step_makes_a_curve(workspace, collector):
    for step in (8, 9, 10):
        workspace.progress_file.write_text(json.dumps({"step": step, "loss": 1}))
        collector.read()
    assert points(collector) == {"loss": [(8, 1), (9, 1), (10, 1)]}


def test_names_are_bounded_and_leave_room_for_a_result(workspace, collector):
    append(workspace, {"step": 1, "x" * 101: 1, "\x1b[2J": 1, "\0": 1, " ": 1, "<b>é": 1})
    append(workspace, {"step": 1} | {f"norm{n}": 1 for n in range(100)})
    append(workspace, {"step": 2} | {f"eval_loss{n}": 1 for n in range(100)})
    names = ["<b>é", *(f"norm{n}" for n in range(47)), *(f"eval_loss{n}" for n in range(16))]
    assert list(points(collector)) == names
    assert [remark[:26] for remark in collector.remarks()] == ["Some metrics were left out"]


def test_the_jobs_log_says_when_the_node_could_not_read(workspace, collector, monkeypatch):
    def broken(record):
        raise ImportError("protobuf")

    log_scalars(workspace.output, "loss", 1)
    asyncio.run(collector.finish())
    assert collector.remarks() == []
    log_scalars(workspace.output / "more", "loss", 2)
    monkeypatch.setattr("gardu_agent.attempts.metrics.events.scalars", broken)
    with pytest.raises(ImportError):
        asyncio.run(collector.finish())
    assert "could not read the job's metrics" in collector.remarks()[0]


def test_the_next_agent_goes_on_where_the_last_one_was(workspace, collector):
    append(workspace, {"step": 1, "loss": 2})
    log_scalars(workspace.output, "lr", 0.5).rename(gone := workspace.output / "1.tfevents")
    collector.read()
    gone.unlink()
    workspace.progress_file.write_text('{"step": 2, "loss": 3}')
    later = Collector("attempt", workspace, None)
    assert points(later) == {"loss": [(1, 2), (2, 3)], "lr": [(0, 0.5)]}


def test_a_summary_writers_scalars_are_read_and_the_rest_is_not(workspace, collector, monkeypatch):
    monkeypatch.chdir(workspace.work)
    with SummaryWriter() as writer:
        writer.add_scalar("train/loss", 0.1, 1)
        writer.add_text("notes", "x" * 200_000, 1)
        writer.add_histogram("weights", np.arange(9), 1)
        writer.add_scalar("train/loss", math.nan, 2)
        writer.add_scalar("zero", 0, 2)
        writer.add_scalar("single", 0.3, 2, new_style=True)
        writer.add_scalar("double", 1 / 3, 2, new_style=True, double_precision=True)
        writer.add_scalars("acc", {"a": 1, "b": 2}, 3)
        # As TensorFlow 2 writes them.
        for tag, numbers, plugin in (
            ("packed", [2.5], "scalars"),
            ("two", [1, 2], ""),
            ("hp", [0], "hparams"),
        ):
            event = event_pb2.Event()
            value = event.summary.value.add(tag=tag)
            value.metadata.plugin_data.plugin_name, value.tensor.dtype = plugin, 1
            value.tensor.tensor_content = np.float32(numbers).tobytes()
            writer.file_writer.add_event(event, 4)
    own = Writer(str(workspace.output))
    own.add_scalar("tensorboards_own", 1.5, 5)
    own.close()
    assert points(collector) == {
        "train/loss": [(1, 0.1), (2, "NaN")],
        "zero": [(2, 0)],
        "single": [(2, 0.3)],
        "double": [(2, 1 / 3)],
        "acc_a/acc": [(3, 1)],
        "acc_b/acc": [(3, 2)],
        "packed": [(4, 2.5)],
        "tensorboards_own": [(5, 1.5)],
    }


def test_only_equal_tags_get_their_folders_names_and_a_copy_is_no_new_run(workspace, collector):
    log_scalars(workspace.work / "logs/lr-0.1/train", "error", 1)
    log_scalars(workspace.work / "logs/lr-0.1" / "val\né", "error", 2)
    log_scalars(workspace.work / "logs/lr-0.1/train", "loss", 3)
    append(workspace, {"step": 0, "loss": 4, "train/error": 5})
    before = points(collector)
    shutil.copytree(workspace.work / "logs", workspace.output / "logs")
    assert points(collector) == before
    assert {name: value for name, [(_, value)] in before.items()} == {
        "loss": 4,
        "train/error": 5,
        "tensorboard/loss": 3,
        "train/error (2)": 1,
        "val?é/error": 2,
    }


def test_a_file_is_followed_byte_by_byte_and_past_a_broken_record(workspace, collector, tmp_path):
    whole = log_scalars(tmp_path / "elsewhere", "loss", 3, 2, 1).read_bytes()
    broken = struct.pack("<QI", 3, 0) + b"\xff" * 7
    last = log_scalars(tmp_path / "other", "acc", 1).read_bytes()
    lengths = set()
    with (workspace.output / "events.out.tfevents.1").open("wb", buffering=0) as file:
        for byte in whole + broken + last + b"\xff" * 30:
            file.write(bytes([byte]))
            lengths.add(len(points(collector).get("loss", [])))
    assert lengths == {0, 1, 2, 3}
    assert points(collector) == {"acc": [(0, 1)], "loss": [(0, 3), (1, 2), (2, 1)]}


def test_a_huge_event_file_is_read_only_in_part(workspace, collector):
    os.truncate(log_scalars(workspace.output, "loss", 1), 2**36)
    assert curves(collector, is_last=False)["loss"].points == [(0, 1)]
    assert "last values are missing" in collector.remarks()[0]


def test_writers_that_began_in_different_seconds_make_one_curve(workspace, collector):
    log_scalars(workspace.work / "runs/Jan01_10-00-01_host", "loss", 3)
    collector.read()
    log_scalars(workspace.work / "runs/Jan01_10-00-02_host", "loss", 3, 2)
    assert points(collector) == {"loss": [(0, 3), (1, 2)]}


def test_no_link_is_followed_and_no_pipe_is_waited_for(workspace, collector, tmp_path):
    outside = log_scalars(tmp_path / "outside", "secret", 1, 2)
    (workspace.work / "runs").symlink_to(outside.parent)
    (workspace.output / "link.tfevents").symlink_to(outside)
    os.mkfifo(workspace.output / "pipe.tfevents")
    log_scalars(workspace.work / "lib/site-packages/tests", "example", 1)
    found = [log_scalars(workspace.output / tag, tag, 1) for tag in "abc"]
    assert list(points(collector)) == ["a", "b", "c"]
    # What the search has found is replaced before the next round.
    for file in found:
        file.unlink()
    found[0].symlink_to(outside)
    os.mkfifo(found[1])
    found[2].parent.rmdir()
    found[2].parent.symlink_to(outside.parent)
    shutil.copy(outside, outside.with_name(found[2].name))
    assert list(curves(collector, is_last=False)) == ["a", "b", "c"]


def test_files_from_before_the_command_are_not_its_own(workspace, collector):
    log_scalars(workspace.work / "runs/on-the-laptop", "loss", 9)
    pass_over_earlier_files(workspace, None)
    log_scalars(workspace.work / "runs/now", "loss", 1)
    assert points(collector) == {"loss": [(0, 1)]}


def test_a_bare_jobs_end_waits_for_nothing(collector):
    with pytest.raises(StopIteration):
        collector.finish().send(None)


def test_metrics_go_apart_from_reports_when_due_and_before_the_end(workspace, collector):
    sent, phase = [], Phase.RUNNING

    async def send(text):
        sent.append(json.loads(text))

    def types_sent_for(*steps):
        names = [f"loss{n}" for n in range(MOST_METRICS)]
        append(workspace, *({"step": step} | dict.fromkeys(names, step) for step in steps))
        collector.read(is_last=True)
        sent.clear()
        asyncio.run(reporter.send_updates([attempt], heartbeat_seconds=3600, leaving=False))
        return [message["type"] for message in sent]

    attempt = SimpleNamespace(id="attempt", workspace=workspace, metrics=collector)
    attempt.report = lambda: AttemptReport(attempt_id="attempt", phase=phase)
    monitor = SimpleNamespace(condition=Condition(), take_samples=lambda ended: [])
    reporter = Reporter(send, monitor)
    assert types_sent_for(*range(300)) == ["metrics", "report"]
    assert max(len(curve["points"]) for curve in sent[0]["curves"].values()) <= MOST_POINTS
    assert len(json.dumps(sent[1])) < 1000
    assert types_sent_for(300) == []
    phase = Phase.DONE
    assert types_sent_for() == ["metrics", "report"]
    assert types_sent_for() == []
