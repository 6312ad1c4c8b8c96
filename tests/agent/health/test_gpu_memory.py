"""The real child process and its ctypes calls, against a library that keeps "GPU" memory in RAM."""

import pytest

from gardu_agent.hardware.amd import Amd
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.health import gpu_probe
from tests.support import cuda_driver

GPU = Gpu("GPU-a", "", 128)


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    return cuda_driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def _stand_in_driver(library_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library_folder))


@pytest.mark.parametrize("vendor", [Nvidia, Amd])
def test_sound_memory_passes(vendor):
    assert gpu_probe.memory_problem(vendor(), GPU) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stuck at 0", "did not keep what was written to it (64 MiB tested)"),
        ("stuck at 1", "did not keep"),
        ("crossed", "did not keep"),
        ("ecc", "cuMemcpyDtoH_v2 failed with error 214"),
        ("full", "no memory is free"),
        ("crash", "killed by signal 9"),
    ],
)
def test_a_fault_is_reported(monkeypatch, fault, message):
    monkeypatch.setenv("FAULT", fault)
    assert message in str(gpu_probe.memory_problem(Nvidia(), GPU))


def test_a_hang_is_cut_short(monkeypatch):
    monkeypatch.setenv("FAULT", "hang")
    monkeypatch.setattr(gpu_probe, "_START_SECONDS", 0.2)
    assert str(gpu_probe.memory_problem(Nvidia(), GPU)) == "no answer in 0.2 s"


def test_unified_memory_is_taken_only_up_to_a_limit(monkeypatch):
    monkeypatch.setenv("FAULT", "small")  # Any block after the first is an error.
    monkeypatch.setattr(gpu_probe, "_UNIFIED_LIMIT_MIB", 32)
    assert gpu_probe.memory_problem(Nvidia(), Gpu("GPU-a", "NVIDIA GB10", None)) is None
    assert str(gpu_probe.memory_problem(Nvidia(), GPU)) == "cuMemAlloc_v2 failed with error 1"
