"""Whether a GPU is free for the next job, on a stand-in for NVML."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.health import monitor, occupancy
from gardu_agent.runtimes.process import ProcessRuntime
from gardu_agent.runtimes.sandbox import SandboxRuntime
from tests.support.nvml import Board, Nvml, Slice, recorded_board
from tests.support.processes import Service

PID = 2**22 + 1  # No process has it.


@pytest.fixture
def inventory(monkeypatch, tmp_path):
    (tmp_path / "driver/nvidia-caps").mkdir(parents=True)
    (tmp_path / "driver/nvidia-caps/mig-minors").touch()

    def make(board):
        Nvml([board]).install(monkeypatch)
        vendor = Nvidia(tmp_path)
        gpus = tuple(vendor.gpus())
        return Inventory("h100", len(gpus), gpus, vendor)

    return make


def busy_devices(found, runtime=SandboxRuntime):
    return [fault.device for fault in occupancy.faults(runtime(), found, range(found.count))]


CASES = {
    "idle": (Board(used_mib=512), []),
    "memory-not-freed": (Board(used_mib=513), [0]),
    "a-process": (Board(processes=[(PID, 1, "C")]), [0]),
    "a-display-server": (Board(used_mib=900, processes=[(PID, 800, "G")]), []),
    "a-desktop": (Board(used_mib=4000, has_display=True, processes=[(PID, 9, "C")]), []),
    "unified-idle": (Board(memory_mib=None, used_mib=9000), []),
    "unified-a-process": (Board(memory_mib=None, processes=[(PID, None, "C")]), [0]),
    "one-slice-of-two": (
        Board(used_mib=5000, slices=[Slice(), Slice(instance=2, used_mib=5000)]),
        [1],
    ),
    "slices-that-share-memory": (
        Board(slices=[Slice(used_mib=5000, processes=[(PID, 5000, "C")]), Slice(used_mib=5000)]),
        [0],
    ),
}


@pytest.mark.parametrize(("board", "expected"), CASES.values(), ids=CASES)
def test_what_keeps_a_job_off_a_gpu(inventory, board, expected):
    assert busy_devices(inventory(board)) == expected
    assert busy_devices(inventory(board), ProcessRuntime) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a100_sxm4_v12", []), ("a10g", []), ("rtx_4000_sff_ada_v13", []), ("tesla_t4", [0])],
)
def test_recorded_gpus(inventory, shared_data, name, expected):
    board = recorded_board(shared_data / f"fixtures/query_{name}.xml")
    assert busy_devices(inventory(board)) == expected


@pytest.mark.parametrize("runtime", [SandboxRuntime, ProcessRuntime])
def test_a_jobs_leftover_counts_even_on_a_desktop(inventory, tmp_path, runtime):
    stray = Service(["sleep", "600"], tmp_path / "log", env={"GARDU_JOB_ID": "job_1"})
    try:
        found = inventory(Board(has_display=True, processes=[(stray.process.pid, 9, "C+G")]))
        stray.until(lambda: busy_devices(found, runtime) == [0], "the stray")
    finally:
        stray.stop()


def test_a_job_waits_while_the_driver_frees_the_memory(inventory, tmp_path, monkeypatch):
    board, real = Board(used_mib=3000), occupancy.faults

    def freeing(*arguments):
        board.used_mib -= 1000
        return real(*arguments)

    monkeypatch.setattr(occupancy, "faults", freeing)
    monkeypatch.setattr(monitor, "_TICK_SECONDS", 0)
    node = SimpleNamespace(data_dir=tmp_path, runtime=SandboxRuntime(), inventory=inventory(board))
    waiting = monitor.Monitor(node, {}, lambda: None).await_free_gpus([0], threading.Event())
    assert (asyncio.run(waiting), board.used_mib) == (None, 0)
