"""Says which packages a recipe must have and must not use, before anything imports them."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from gardu.errors import InputError
from gardu.messages import Message


def require_packages(*names: str, extra: str = "recipes") -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise InputError(Message("recipes.packages_missing", missing=missing, extra=extra))


def hide_packages(*, with_deepspeed: bool = False, with_fp8: bool = False) -> None:
    """Libraries import these wherever they are installed.

    `kernels` downloads code from the hub and runs it, and the others take seconds to import.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"
    for name in ["kernels"] + ["deepspeed"] * (not with_deepspeed) + ["torchao"] * (not with_fp8):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It would miss `kernels` aloud.


@contextmanager
def large_imports() -> Iterator[None]:
    """Torch and transformers make a million objects and no garbage, so the collector skips them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
