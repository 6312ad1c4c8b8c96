"""What images are made of, fetched outside the testbeds, which have no network."""

import shutil
import sys
import tomllib

from tests.support.processes import ROOT, program
from tests.testbeds.cache import cached
from tests.testbeds.commands import SBIN, run

_PACKAGES = "python3-pip,python3-venv,bubblewrap,caddy,postgresql-15,redis-server,systemd"
_UNUSED = ["var/cache/apt", "var/lib/apt", "var/lib/postgresql/15", "usr/share/doc"]
_UNUSED += ["usr/share/locale", "usr/lib/postgresql/15/lib/bitcode"]
# The bulk of what only the servers need.
_SERVERS = ["usr/*/postgresql", "usr/share/i18n", "usr/share/perl", "usr/lib/*/perl"]
_SERVERS += ["usr/bin/caddy", *(f"usr/lib/*/lib{name}*" for name in ("LLVM", "icu", "perl", "z3"))]


def wheels(*extras):
    """A folder with all that pip needs to build Gardu and install it with these extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    for extra in extras:
        needs += project["project"]["optional-dependencies"][extra]
    needs = [need for need in needs if not need.startswith("gardu[")]
    needs.append("async-timeout")  # redis needs it on Debian's Python, 3.11.2, and on no later one.
    pins = ROOT / "constraints.txt"

    def fetch(folder):
        pip = [sys.executable, "-m", "pip", "download", "--constraint", pins]
        # For Debian's Python, which may not be the one that runs the tests.
        run(*pip, "--python-version=3.11", "--only-binary=:all:", "--dest", folder, *needs)

    return cached(f"{extras[0]}-wheels", [needs, pins.read_text()], fetch)


def debian(*, servers):
    """A root file system with Python, as a tar file."""
    folder = cached("debian", [_PACKAGES, _UNUSED, _SERVERS], _install_debian)
    return folder / ("servers.tar" if servers else "python.tar")


def _install_debian(folder):
    debootstrap, root = program("debootstrap", "debootstrap", SBIN), folder / "root"
    # The namespaces take its mounts and stray daemons with them.
    isolated = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    run(*isolated, debootstrap, "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root)
    for name, left_out in ("servers", _UNUSED), ("python", _UNUSED + _SERVERS):
        tar = ["tar", "--create", "--numeric-owner", f"--file=../{name}.tar"]
        excludes = [f"--exclude=./{path}" for path in left_out]
        run(*tar, "--no-wildcards-match-slash", *excludes, ".", cwd=root)
    shutil.rmtree(root)
