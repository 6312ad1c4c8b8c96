"""What images are made of, fetched outside the testbeds, which have no network."""

import platform
import shutil
import sys
import tomllib
from functools import partial
from importlib.metadata import requires

from tests.support.processes import ROOT, program
from tests.testbeds.cache import cached
from tests.testbeds.commands import run

WHEELS_PORT = 8099
_PINS = ROOT / "constraints.txt"
# Torch's C++ headers and its own test programs: most of its files, and a quarter of its bytes.
_UNUSED_IN_TORCH = ["torch/include/*", "torch/test/*", "torch/bin/test_*", "torch/bin/*Test"]

_PACKAGES = "python3-venv,bubblewrap,ca-certificates,caddy,postgresql-15,redis-server,systemd"
# An engine hashes and copies each byte of an image several times, and compresses it for a push.
_UNUSED = ["var/cache/*", "var/lib/apt", "var/lib/dpkg/info", "var/lib/postgresql/15"]
_UNUSED += [f"usr/share/{name}" for name in ("doc", "i18n", "locale", "man", "perl")]
_UNUSED += [f"usr/lib/*/{name}" for name in ("gconv", "perl*", "libperl*", "libLLVM*", "libz3*")]
_UNUSED += ["usr/bin/perl*", "usr/lib/postgresql/15/lib/bitcode", "usr/lib/postgresql/15/lib/llvm*"]
_ONLY_FOR_SERVERS = ["usr/*/postgresql", "usr/bin/caddy", "usr/bin/redis-*", "usr/lib/*/libicu*"]
_FAST_START = ROOT / "tests/support/fast_start/sitecustomize.py"


def wheels(*extras):
    """A folder with all that pip needs to build Gardu and install it with these extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    for extra in extras:
        needs += project["project"]["optional-dependencies"][extra]
    needs = [need for need in needs if not need.startswith("gardu[")]
    needs.append("async-timeout")  # redis needs it on Debian's Python, 3.11.2, and on no later one.
    inputs = [needs, _PINS.read_text(), _UNUSED_IN_TORCH]
    return cached(f"{extras[0]}-wheels", inputs, partial(_download, needs))


def _download(needs, folder):
    """pip takes torch, since its settings may name a build for this machine. uv finds the rest."""
    torch = [need for need in needs if need.startswith("torch>")]
    others = [need for need in needs if need not in torch]
    if torch:
        others += requires("torch")
    # For Debian's Python, which may not be the one that runs the tests.
    options = ["--python-version=3.11", "--only-binary=:all:", "--constraint", _PINS]
    uv = [sys.executable, "-m", "uv", "pip", "compile", "-", "--format=pylock.toml", *options]
    debian_12 = f"--python-platform={platform.machine()}-manylinux_2_36"
    lock = tomllib.loads(run(*uv, debian_12, input="\n".join(others)).stdout)
    urls = [package["wheels"][0]["url"] for package in lock["packages"]]
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
    run(*pip, *options, *torch, *urls)
    for wheel in folder.glob("torch-*.whl"):
        run(program("zip", "zip"), "--delete", wheel, *_UNUSED_IN_TORCH)


def serve_wheels(testbed, folder):
    """Served, since wheels that lay in a base would stay in every image."""
    server = [sys.executable, "-m", "http.server", "--bind=0.0.0.0", f"--directory={folder}"]
    testbed.start("wheels", *server, WHEELS_PORT)
    testbed.until("bash", "-c", f"true </dev/tcp/127.0.0.1/{WHEELS_PORT}")


def debian(*, servers):
    """A root file system with Python, as a tar file."""
    inputs = [_PACKAGES, _UNUSED, _ONLY_FOR_SERVERS, _FAST_START.read_text()]
    return cached("debian", inputs, _install_debian) / ("servers.tar" if servers else "python.tar")


def _install_debian(folder):
    root, apt_settings = folder / "root", folder / "apt.conf"
    # It reaches the mirror in the way that this machine does.
    apt_settings.write_text(run("apt-config", "dump", "Acquire").stdout)
    options = ["--variant=apt", f"--include={_PACKAGES}", f"--aptopt={apt_settings}"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale")]
    # The namespaces take its mounts and stray daemons with them.
    isolated = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    run(*isolated, program("mmdebstrap", "mmdebstrap"), *options, "bookworm", root)
    # In a testbed there is no mirror to wait for.
    (root / "etc/apt/apt.conf.d/99mmdebstrap").write_text('Acquire::Retries "0";\n')
    shutil.copy(_FAST_START, root / "etc/python3.11")
    for name, left_out in ("servers", _UNUSED), ("python", _UNUSED + _ONLY_FOR_SERVERS):
        tar = ["tar", "--create", "--numeric-owner", f"--file=../{name}.tar"]
        excludes = [f"--exclude=./{path}" for path in left_out]
        run(*tar, "--no-wildcards-match-slash", *excludes, ".", cwd=root)
    shutil.rmtree(root)
