"""A stand-in for CUDA's and HIP's libraries, which keeps the memory of "GPU-a" in RAM.

A test breaks it with the variable FAULT, or with a file of the fault's name beside it.
"""

import shutil
import subprocess

import pytest

LIBRARY = r"""
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int is(char *name, char *value) { return getenv(name) && !strcmp(getenv(name), value); }
#define FAULT(name) (is("FAULT", name) || !access(FOLDER "/" name, F_OK))
static void *first;
static int blocks;
static int start(char *variable) {
    if (FAULT("hang")) pause();
    if (FAULT("crash")) raise(SIGKILL);
    if (FAULT("segfault")) raise(SIGSEGV);
    if (FAULT("not ready")) return 802;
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


def build(folder):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build the stand-in for the driver")
    command = ["cc", "-O1", "-shared", "-fPIC", f'-DFOLDER="{folder}"', "-xc", "-"]
    subprocess.run([*command, "-o", folder / "libcuda.so.1"], input=LIBRARY, text=True, check=True)
    (folder / "libamdhip64.so").symlink_to("libcuda.so.1")
    return folder
