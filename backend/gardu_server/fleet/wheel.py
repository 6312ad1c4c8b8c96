"""This very Gardu as a wheel, for new machines: it need not be on any package index."""

import base64
import hashlib
import io
import zipfile
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("gardu", "gardu_agent", "gardu_migrations", "gardu_server", "gardu_worker")
_WHEEL = "Wheel-Version: 1.0\nGenerator: gardu\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@cache
def build() -> tuple[str, bytes]:
    """Its name and its bytes, which are the same for the same code."""
    installed = distribution("gardu")
    stem = f"gardu-{installed.version}"
    files = {}
    for package in _PACKAGES:
        spec = find_spec(package)
        folder = Path(spec.origin if spec and spec.origin else "").parent
        for file in sorted(folder.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                files[f"{package}/{file.relative_to(folder)}"] = file.read_bytes()
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
