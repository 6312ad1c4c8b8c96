"""The real child process and its ctypes calls, against a library that keeps "GPU" memory in RAM."""

import shutil
import subprocess

import pytest

from gardu_agent.hardware import memory
from gardu_agent.hardware.amd import Amd
from gardu_agent.hardware.nvidia import Nvidia
from gardu_agent.hardware.vendor import Gpu

GPU = Gpu("GPU-a", "", 128)
LIBRARY = r"""
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int is(char *name, char *value) { return getenv(name) && !strcmp(getenv(name), value); }
#define FAULT(name) is("FAULT", name)
static void *first;
static int blocks;
static int start(char *variable) {
    if (FAULT("hang")) pause();
    if (FAULT("crash")) raise(SIGKILL);
    return is(variable, "GPU-a") ? 0 : 100;
}
int cuInit(unsigned flags) { return start("CUDA_VISIBLE_DEVICES"); }
int hipInit(unsigned flags) { return start("ROCR_VISIBLE_DEVICES"); }
int hipSetDevice(int number) { return number; }
int cuDeviceGet(int *device, int number) { return *device = number; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &first; return 0; }
int cuCtxSetCurrent(void *context) { return context == &first ? 0 : 201; }
int hipMemGetInfo(size_t *spare, size_t *total) { *spare = *total = 80 << 20; return 0; }
int hipMalloc(void **block, size_t bytes) {
    if (FAULT("full")) return 2;
    if (FAULT("small") && blocks++) return 1;
    first = *block = FAULT("crossed") && first ? first : malloc(bytes);
    return 0;
}
int hipMemsetD32(unsigned *block, unsigned word, size_t count) {
    for (size_t i = 0; i < count; i++) block[i] = word;
    if (FAULT("stuck at 1")) block[count - 1] |= 1;
    if (FAULT("stuck at 0")) block[count / 2] &= ~1u;
    return 0;
}
int hipMemcpyDtoH(void *to, void *block, size_t bytes) {
    memcpy(to, block, bytes);
    return FAULT("ecc") ? 214 : 0;
}
int cuMemGetInfo_v2(size_t *a, size_t *b) { return hipMemGetInfo(a, b); }
int cuMemAlloc_v2(void **a, size_t b) { return hipMalloc(a, b); }
int cuMemsetD32_v2(unsigned *a, unsigned b, size_t c) { return hipMemsetD32(a, b, c); }
int cuMemcpyDtoH_v2(void *a, void *b, size_t c) { return hipMemcpyDtoH(a, b, c); }
"""


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build the stand-in for the driver")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    (folder / "libamdhip64.so").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture(autouse=True)
def _stand_in_driver(library_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library_folder))


@pytest.mark.parametrize("vendor", [Nvidia, Amd])
def test_sound_memory_passes(vendor):
    assert vendor().test_memory(GPU) is None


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
    assert message in Nvidia().test_memory(GPU)


def test_a_hang_is_cut_short(monkeypatch):
    monkeypatch.setenv("FAULT", "hang")
    monkeypatch.setattr(memory, "_START_SECONDS", 0.2)
    assert Nvidia().test_memory(GPU) == "no answer in 0.2 s"


def test_unified_memory_is_taken_only_up_to_a_limit(monkeypatch):
    monkeypatch.setenv("FAULT", "small")  # Any block after the first is an error.
    monkeypatch.setattr(memory, "_UNIFIED_LIMIT_MIB", 32)
    assert Nvidia().test_memory(Gpu("GPU-a", "NVIDIA GB10", None)) is None
    assert Nvidia().test_memory(GPU) == "cuMemAlloc_v2 failed with error 1"
