"""`gardu volume cp` against `rclone copy` with its defaults, to the same store and back.

Each figure is one whole command, with its start. The store is on this machine, and the platform
has no node. rclone goes straight to the store. Gardu goes through its server, which flushes what it
writes to a folder; rclone does not. Gardu's download is compared with the source.
"""

import shutil
import subprocess
from urllib.parse import parse_qs, unquote, urlsplit

import psutil

from benchmarks.volumes import measuring
from benchmarks.volumes.measuring import GB, SMALL_BYTES, STORES, report, timed, volume_cp
from tests.support.processes import program
from tests.testbeds.cache import CACHE

TARGET_SHARE, TARGET_MB = 0.8, 300


def large(folder, scale):
    size_bytes = int(5 * GB * scale)
    _compare(folder, f"One file of {size_bytes / GB:g} GB", 1, size_bytes)


def small(folder, scale):
    count = int(10_000 * scale)
    _compare(folder, f"{count:,} files of 4 KiB", count, SMALL_BYTES)


def _compare(folder, title, count, size_bytes):
    rclone = program(
        "rclone", "rclone", [CACHE / "rclone/bin"], "micromamba install -c conda-forge"
    )
    source = measuring.write_files(folder / "source", count, size_bytes)
    for store in STORES:
        print(f"{title}, in {store}:", flush=True)
        with measuring.platform(folder, store) as (stack, client):
            client.volumes.create("data")
            server, back = psutil.Process(stack.services["up"].process.pid), folder / "back"
            remote, env = _remote(stack)
            for way, ours, theirs in (
                ("up", (f"{source}/", "data:/"), (source, remote)),
                ("down", ("data:/", back), (remote, back)),
            ):
                other = timed([rclone, "copy", *theirs], **env)
                if way == "down":
                    shutil.rmtree(back)  # rclone has checked it.
                before_seconds = sum(server.cpu_times()[:2])
                own = volume_cp(stack, client, *ours)
                server_seconds = sum(server.cpu_times()[:2]) - before_seconds
                if way == "down":
                    subprocess.run(["diff", "-rq", source, back], check=True)
                    shutil.rmtree(back)
                share = other.seconds / own.seconds
                figure = f"{way}: {own.seconds:.1f} s, rclone {other.seconds:.1f} s, so {share:.0%}"
                figure += (
                    f"; CPU seconds: client {own.cpu_seconds:.1f}, server {server_seconds:.1f}"
                )
                report(f"{figure}, rclone {other.cpu_seconds:.1f}", share >= TARGET_SHARE)
                report(f"{way}: the client's peak is {own.peak_mb:.0f} MB", own.peak_mb < TARGET_MB)
            server_mb = measuring.peak_mb(stack.services["up"])
            report(f"the server's peak is {server_mb:.0f} MB", server_mb < TARGET_MB)


def _remote(stack):
    """rclone's name for a place in the platform's store, and the variables that describe it."""
    env = {"RCLONE_CONFIG": "/dev/null"}
    if "GARDU_STORE" not in stack.env:
        return stack.folder / "rclone", env
    url = urlsplit(stack.env["GARDU_STORE"])
    options = {
        "TYPE": "s3",
        "PROVIDER": "SeaweedFS",
        "ENDPOINT": parse_qs(url.query)["endpoint"][0],
        "ACCESS_KEY_ID": url.username,
        "SECRET_ACCESS_KEY": unquote(url.password),
    }
    env |= {f"RCLONE_CONFIG_STORE_{name}": value for name, value in options.items()}
    return f"store:{url.hostname}/rclone", env
