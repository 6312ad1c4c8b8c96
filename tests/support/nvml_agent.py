"""`gardu`, with a stand-in for NVML that follows a JSON file: `nvml_agent FILE ARGUMENTS...`."""

import json
import sys
import threading
import time
from pathlib import Path

import pytest

from gardu.cli.main import main
from gardu.messages import verbatim
from gardu_agent.attempts.software import torch_check
from gardu_agent.hardware import infiniband, nvidia
from gardu_agent.hardware.infiniband import Port
from gardu_agent.health import gpu_probe, monitor
from tests.support.nvml import Board, Nvml

file = Path(sys.argv.pop(1))
boards = [Board(minor=n, nvlinks=[True] * 4, uuid=f"GPU-{n}") for n in range(2)]
nvml = Nvml(boards, [["X", "NV4"], ["NV4", "X"]]).install(pytest.MonkeyPatch())
state = {}
monitor._DRIVER_TIMEOUT_SECONDS = 5
monitor._FREEING_SECONDS = 1
read = nvidia.Nvidia.read
nvidia.Nvidia.poll_seconds = 0.5
gpu_probe.memory_problem = lambda *_: as_message(state.get("bad_memory"))
gpu_probe.start_problem = lambda _, __, gpu: as_message(state.get("no_cuda", {}).get(gpu.uuid))
torch_check.of_the_agent = lambda vendor: None
infiniband.ports = lambda *_: [Port("mlx5_0", 1, not state.get("port_is_down"), False, 400)]


def as_message(text):
    return text and verbatim(text)


def read_unless_it_hangs(*arguments):
    while state.get("driver_hangs"):
        time.sleep(0.05)
    return read(*arguments)


def look():
    if (new := json.loads(file.read_text())) != state:
        state.clear()
        state.update(new)
        vars(boards[0]).update(vars(Board(nvlinks=[True] * 4, uuid="GPU-0")) | new.get("gpu", {}))
        if "xid" in new:
            nvml.xid(0, new["xid"])


def follow():
    while True:
        time.sleep(0.05)
        look()


nvidia.Nvidia.read = read_unless_it_hangs
look()
threading.Thread(target=follow, daemon=True).start()
main()
