"""A program: `torch_build.py [FOLDERS]` prints, as JSON, what this Python's torch was built for.

FOLDERS are searched first. It imports nothing that it finds, and runs on an image's older Python.
"""

import glob
import json
import os
import re
import sys
from importlib.util import find_spec

# A job with one of these may want torch only for its data loaders.
_OTHER_GPU_LIBRARIES = ("cupy", "jax_plugins", "paddle", "pycuda", "tensorflow", "tensorrt")


def describe() -> "dict[str, object] | None":
    found = find_spec("torch")
    if found is None or found.origin is None:
        return None
    with open(os.path.join(os.path.dirname(found.origin), "version.py"), encoding="utf-8") as file:
        values = dict(re.findall(r"""(?m)^(\w+)\b.*= ["'](.+)["']$""", file.read()))
    return {
        "version": values["__version__"],
        "cuda": values.get("cuda"),
        "hip": values.get("hip"),
        "has_other_gpu_library": any(find_spec(name) for name in _OTHER_GPU_LIBRARIES),
        # NVIDIA's images bring a newer libcuda, which works on an older driver.
        "has_compat_driver": bool(
            glob.glob("/usr/local/cuda*/compat/**/libcuda.so*", recursive=True)
        ),
    }


if __name__ == "__main__":
    sys.path[:0] = sys.argv[1:]
    print(json.dumps(describe()))
