"""Stand-ins for the python, postgres and redis images, so that no registry is needed."""

import fcntl
import hashlib
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.beds.engine import CACHE, HERE, SBIN, run
from tests.support.processes import ROOT, program

_PACKAGES = "python3-venv,postgresql-15,redis-server"


def build(engine):
    """Returns the variables that make docker-compose.yml use them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    needs = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    needs += [need for need in extras["server"] + extras["agent"] if not need.startswith("gardu[")]
    needs.append("async-timeout")  # redis needs it on Debian's Python, 3.11.2, and on no later one.
    pins = (ROOT / "constraints.txt").read_text()
    wheels = _cached("wheels", [needs, pins], lambda folder: _fetch_wheels(folder, needs))
    debian = _cached("debian", _PACKAGES, _install_debian)

    engine.docker("import", debian / "root.tar", "stand-in-debian")
    with tempfile.TemporaryDirectory() as context:
        shutil.copytree(HERE / "stand_ins", context, dirs_exist_ok=True)
        shutil.copytree(wheels, Path(context, "wheels"))
        images = {
            f"{name.upper()}_IMAGE": f"stand-in-{name}" for name in ("base", "postgres", "redis")
        }
        for image in images.values():
            engine.docker("build", "--target", image, "--tag", image, context)
    return images


def _cached(name, inputs, fill):
    folder = CACHE / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch, name)
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder


def _fetch_wheels(folder, needs):
    pip = [sys.executable, "-m", "pip", "download", "--constraint", ROOT / "constraints.txt"]
    # For Debian's Python, which may not be the one that runs the tests.
    run(*pip, "--python-version=3.11", "--only-binary=:all:", "--dest", folder, *needs)


def _install_debian(folder):
    debootstrap, root = program("debootstrap", "debootstrap", SBIN), folder / "root"
    # The namespaces take its mounts and stray daemons with them.
    isolated = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    run(*isolated, debootstrap, "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
    unused = ["var/cache/apt", "var/lib/apt", "var/lib/postgresql/15", "usr/share/doc"]
    unused += ["usr/share/locale", "usr/lib/postgresql/15/lib/bitcode"]
    excludes = [f"--exclude=./{path}" for path in unused]
    run("tar", "--create", "--numeric-owner", "--file=../root.tar", *excludes, ".", cwd=root)
    shutil.rmtree(root)
