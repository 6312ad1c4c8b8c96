"""A program: `memory_patterns.py cuda|hip [LIMIT_MIB]` tests the first visible GPU.

With no limit it only starts the driver and fills one small block.
It needs only the standard library and the vendor's own. If it refuses the GPU, its last line
says why as JSON: the end of a message's code, and its parameters.
"""

import ctypes
import json
import sys
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p
from typing import NoReturn

REFUSED_EXIT_CODE = 3
_BLOCK_BYTES = 32 * 2**20
_FRACTION_OF_FREE = 0.9  # The driver needs the rest for its page tables.
_OUT_OF_MEMORY = 2  # In both CUDA and HIP.
_ODD_MULTIPLIER = 0x9E3779B1  # No two blocks get the same word, so crossed addresses show.

_HIP = "libamdhip64.so"
_LIBRARIES = {
    "cuda": ("libcuda.so.1",),
    "hip": (_HIP, f"{_HIP}.7", f"{_HIP}.6", f"/opt/rocm/lib/{_HIP}"),
}
_FUNCTIONS = {
    "cuda": ("cuMemGetInfo_v2", "cuMemAlloc_v2", "cuMemsetD32_v2", "cuMemcpyDtoH_v2"),
    "hip": ("hipMemGetInfo", "hipMalloc", "hipMemsetD32", "hipMemcpyDtoH"),
}


class Device:
    def __init__(self, api: str) -> None:
        self._library = _load(_LIBRARIES[api])
        self._get_info, self._allocate, self._set_words, self._copy_out = _FUNCTIONS[api]
        if api == "hip":
            self._call("hipInit", 0)
            self._call("hipSetDevice", 0)
            return
        device, context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def take_blocks(self, limit_bytes: int) -> list[c_void_p]:
        free, total = c_size_t(), c_size_t()
        self._call(self._get_info, byref(free), byref(total))
        blocks = []
        for _ in range(min(int(free.value * _FRACTION_OF_FREE), limit_bytes) // _BLOCK_BYTES):
            block = c_void_p()
            arguments = byref(block), c_size_t(_BLOCK_BYTES)
            if self._call(self._allocate, *arguments, allowed=_OUT_OF_MEMORY):
                break
            blocks.append(block)
        if not blocks:
            _refuse("no_memory")
        return blocks

    def fill(self, block: c_void_p, word: int) -> None:
        self._call(self._set_words, block, c_uint32(word), c_size_t(_BLOCK_BYTES // 4))

    def copy(self, block: c_void_p, into: bytearray) -> None:
        target = (ctypes.c_char * _BLOCK_BYTES).from_buffer(into)
        self._call(self._copy_out, target, block, c_size_t(_BLOCK_BYTES))

    def _call(self, function: str, *arguments: object, allowed: int = 0) -> int:
        status: int = self._library[function](*arguments)
        if status not in (0, allowed):
            _refuse("call_failed", function=function, status=status)
        return status


def _refuse(why: str, **params: object) -> NoReturn:
    print(json.dumps([why, params]), file=sys.stderr)
    sys.exit(REFUSED_EXIT_CODE)


def _load(names: tuple[str, ...]) -> ctypes.CDLL:
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name)
    _refuse("no_library", library=names[0])


def _holds_only(data: bytearray, word: int) -> bool:
    # Data that equals itself moved on by one word repeats that word. This is one memcmp.
    repeats = data.startswith(memoryview(data)[4:])
    return repeats and data.startswith(word.to_bytes(4, sys.byteorder))


def start(api: str) -> None:
    device = Device(api)
    blocks = device.take_blocks(_BLOCK_BYTES)
    device.fill(blocks[0], 0)
    device.copy(blocks[0], bytearray(_BLOCK_BYTES))


def main(api: str, limit_mib: int) -> None:
    device = Device(api)
    blocks = device.take_blocks(limit_mib * 2**20)
    tested_mib = len(blocks) * _BLOCK_BYTES // 2**20
    data = bytearray(_BLOCK_BYTES)
    for inversion in (0, 0xFFFFFFFF):  # Each bit has to hold both a 0 and a 1.
        words = [((n + 1) * _ODD_MULTIPLIER % 2**32) ^ inversion for n in range(len(blocks))]
        for block, word in zip(blocks, words, strict=True):
            device.fill(block, word)
        for block, word in zip(blocks, words, strict=True):
            device.copy(block, data)
            if not _holds_only(data, word):
                _refuse("bad_memory", mib=tested_mib)
    print(f"{tested_mib} MiB tested")


if __name__ == "__main__":
    if sys.argv[2:]:
        main(sys.argv[1], int(sys.argv[2]))
    else:
        start(sys.argv[1])
