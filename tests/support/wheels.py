"""Packages that are small enough to install in a test."""

import hashlib
import zipfile

EDITABLE_BACKEND = """
import os, zipfile
def build_editable(folder, *_, **__):
    open("src/built.py", "w").write("WORD = 'built'")
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        add = wheel.writestr
        add("mine.pth", os.path.abspath("src"))
        add("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1")
        add("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        add("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""


def wheel(folder, name, version):
    """Its module has `VERSION`, and its program prints that. Return its hash."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as made:
        made.writestr(f"{name}.py", f"VERSION = {version}\ndef main(): print('{name}', VERSION)")
        info = f"{name}-{version}.dist-info"
        made.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        made.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        made.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main")
        made.writestr(f"{info}/RECORD", "")
    return hashlib.sha256(file.read_bytes()).hexdigest()
