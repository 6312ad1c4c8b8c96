"""The real probe in real runtimes, against a stand-in for the driver. Nothing runs on a GPU."""

import asyncio
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gardu_agent import runtimes
from gardu_agent.attempts.software import torch_check
from gardu_agent.hardware import torch_build
from gardu_agent.hardware.amd import Amd
from gardu_agent.hardware.discovery import Inventory
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.health import gpu_probe, monitor, self_test
from gardu_agent.runtimes.process import ProcessRuntime
from tests.support import cuda_driver
from tests.support.nvml import Board, Nvml
from tests.support.processes import program

GPU = Gpu("GPU-a", "", 128)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_driver.build(tmp_path)))
    monkeypatch.setattr(gpu_probe, "_PAUSE_SECONDS", 0)
    return tmp_path


@pytest.mark.parametrize("name", ["process", "sandbox"])
@pytest.mark.parametrize(("vendor", "call"), [(Nvidia, "cuInit"), (Amd, "hipInit")])
def test_the_probe_gives_the_drivers_own_error(driver, name, vendor, call):
    if name == "sandbox":
        program("bwrap", "bubblewrap")
    runtime = runtimes.choose(name, [driver])
    assert gpu_probe.start_problem(runtime, vendor(), GPU) is None
    (driver / "not ready").touch()
    assert str(gpu_probe.start_problem(runtime, vendor(), GPU)) == f"{call} failed with error 802"


def test_a_warning_before_the_drivers_error_does_not_hide_a_fabric_that_is_not_ready(driver):
    class WithOneNoisyStream(ProcessRuntime):
        def launch(self, spec, env, layers):
            command = ["sh", "-c", 'echo "[a warning]"; exec "$@" 2>&1', "sh", *spec.command]
            return super().launch(replace(spec, command=command), env, layers)

    (driver / "not ready").touch()
    inventory = SimpleNamespace(vendor=Nvidia(), gpus=[GPU])
    [fault] = self_test.probe_faults(WithOneNoisyStream(), inventory, [0])
    assert fault.awaits_fabric
    assert str(fault.what) == "CUDA cannot start on GPU 0: cuInit failed with error 802"


def test_a_driver_that_only_the_agent_can_reach_does_not_pass(driver):
    program("bwrap", "bubblewrap")
    assert gpu_probe.start_problem(ProcessRuntime(), Amd(), GPU) is None
    assert gpu_probe.start_problem(runtimes.choose("sandbox"), Amd(), GPU) is not None


@pytest.mark.parametrize(
    ("fault", "words"),
    [("segfault", "killed by signal 11"), ("full", "no memory is free"), ("hang", "no answer")],
)
def test_a_driver_that_crashes_or_hangs_does_not_pass(driver, monkeypatch, fault, words):
    if fault == "hang":
        monkeypatch.setattr(gpu_probe, "_START_SECONDS", 0.2)
    (driver / fault).touch()
    assert words in str(gpu_probe.start_problem(ProcessRuntime(), Nvidia(), GPU))


def test_a_probe_that_is_killed_from_outside_gives_no_verdict(driver):
    (driver / "crash").touch()  # As a neighbour's hunger for memory could bring about.
    with pytest.raises(OSError, match="signal 9"):
        gpu_probe.start_problem(ProcessRuntime(), Nvidia(), GPU)


@pytest.fixture
def install_torch(tmp_path, monkeypatch):
    """Make the only packages that can be found, on a driver for CUDA 13.0."""
    Nvml([Board()]).install(monkeypatch)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])

    def install(cuda=None, hip=None, beside=()):
        for name in ("torch", *beside):
            (tmp_path / name).mkdir()
            (tmp_path / name / "__init__.py").write_text("raise SystemExit")
        lines = f"__version__ = '2.9'\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n"
        (tmp_path / "torch/version.py").write_text(lines)

    monkeypatch.setattr(torch_build.glob, "glob", lambda *_, **__: [])
    return install


@pytest.mark.parametrize(
    ("vendor", "build", "expected"),
    [
        (Nvidia, {}, "torch 2.9 is built without CUDA"),
        (Nvidia, {"hip": "7.0"}, "torch 2.9 is built without CUDA"),
        (Nvidia, {"cuda": "12.8"}, None),
        (Nvidia, {"cuda": "13.2"}, None),
        (Nvidia, {"cuda": "14.0"}, "torch 2.9 needs CUDA 14.0, and the driver stops at 13.x"),
        (Nvidia, {"beside": ["jax_plugins"]}, None),
        (Amd, {"cuda": "12.8"}, "torch 2.9 is built without ROCm"),
        (Amd, {"hip": "7.0"}, None),
    ],
)
def test_a_torch_must_be_built_for_the_nodes_gpus(install_torch, vendor, build, expected):
    install_torch(**build)
    problem = torch_check.of_the_agent(vendor())
    assert (problem and str(problem)) == expected


def test_an_agent_with_no_torch_proves_each_gpu_and_slice(driver, install_torch):
    gpus = GPU, Gpu("MIG-b", "", 128, "1g.10gb")
    found = self_test.faults_at_start(
        ProcessRuntime(), Inventory("h100", 2, gpus, Nvidia()), [0, 1]
    )
    assert [(str(fault.what), fault.device) for fault in found] == [
        ("CUDA cannot start on GPU 1: cuInit failed with error 100", 1)
    ]


def test_an_agent_whose_own_torch_is_for_the_cpu_offers_no_gpu(driver, install_torch):
    install_torch()
    [fault] = self_test.faults_at_start(
        ProcessRuntime(), Inventory("h100", 1, (GPU,), Nvidia()), [0]
    )
    assert "own torch 2.9 is built without CUDA" in str(fault.what)


def monitor_of(folder, runs):
    inventory = Inventory("h100", 1, (GPU,), Nvidia())
    cache = SimpleNamespace(volume_ids=[])
    node = SimpleNamespace(
        data_dir=folder, inventory=inventory, runtime=ProcessRuntime(), cache=cache
    )
    return monitor.Monitor(node, runs, lambda: None)


@pytest.mark.parametrize("processes", [[], ["trainer"]])
def test_a_gpu_that_another_job_has_filled_is_not_probed(driver, processes):
    (driver / "full").touch()
    run = SimpleNamespace(assignment=SimpleNamespace(devices=[0]), processes=lambda: processes)
    failure = asyncio.run(monitor_of(driver, {"other": run}).probe_gpus([0]))
    assert (failure is None) == bool(processes)


@pytest.mark.parametrize("comes_up", [False, True])
def test_a_starting_agent_waits_for_the_fabric_manager(driver, monkeypatch, comes_up):
    (driver / "not ready").touch()
    monkeypatch.setattr(torch_check, "of_the_agent", lambda vendor: None)
    monkeypatch.setattr(monitor.Monitor, "check", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(monitor, "_FABRIC_WAIT_SECONDS", 60 if comes_up else 0)
    start_fabric = SimpleNamespace(info=lambda *_, **__: (driver / "not ready").unlink())
    if comes_up:
        monkeypatch.setattr(monitor, "log", start_fabric)
    watching = monitor_of(driver, {})
    asyncio.run(watching.check_at_start())
    assert (watching.condition.fault is None) == comes_up
