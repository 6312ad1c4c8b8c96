"""The job's `ssh`. It reaches the job's own nodes, and leaves any other host to OpenSSH."""

import getopt
import os
import re
import shutil
import sys
from typing import NoReturn

from gardu_agent.access.in_job import caller
from gardu_agent.access.in_job.gang import Gang

_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"
# The others say how to find, trust and log in to a host, and the job knows that already.
_UNSUPPORTED = {"-D", "-f", "-G", "-J", "-L", "-N", "-O", "-R", "-s", "-W", "-w"}
_FAILURE_CODE = 255


def main() -> None:
    folder, *arguments = sys.argv[1:]
    gang = Gang.read(folder)
    try:
        before, [destination, *rest] = getopt.getopt(arguments, _OPTIONS)
        after, words = getopt.getopt(rest, _OPTIONS)
    except (getopt.GetoptError, ValueError):
        _leave_to_openssh(arguments)
    options = dict(before + after)
    rank = gang.rank_of(destination.rpartition("@")[2])
    if rank is None or _port(before + after) != "22":  # Such as an sshd that the job has started.
        _leave_to_openssh(arguments)
    if unsupported := options.keys() & _UNSUPPORTED:
        _fail(f"{min(unsupported)} does not work between a job's nodes.")
    if "-n" in options:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    command = 'cd "$GARDU_WORK_DIR"; ' + (" ".join(words) or 'exec "${SHELL:-/bin/sh}"')
    if rank == gang.rank:
        shell = shutil.which("bash") or "/bin/sh"
        caller.become(shell, [shell, "-c", command])

    from gardu_agent.access.in_job import attached  # Only here is asyncssh worth its import.

    wants_terminal = "-t" in options or not (words or "-T" in options)
    work = attached.run(gang, rank, command, has_terminal=wants_terminal and os.isatty(0))
    caller.run("ssh", work, _FAILURE_CODE)


def _port(options: list[tuple[str, str]]) -> str:
    for name, value in options:
        if name == "-p":
            return value
        if name == "-o" and (found := re.match(r"(?i)port[= ]+(.*)", value)):
            return found[1]
    return "22"


def _leave_to_openssh(arguments: list[str]) -> NoReturn:
    caller.leave_to_the_images("ssh", arguments)
    _fail("without OpenSSH in the image, it reaches only the hosts in $GARDU_HOSTFILE.")


def _fail(cause: str) -> NoReturn:
    print(f"[gardu] ssh: {cause}", file=sys.stderr)
    sys.exit(_FAILURE_CODE)
