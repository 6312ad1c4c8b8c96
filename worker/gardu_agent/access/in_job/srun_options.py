"""Reads the options of `srun`, and names those that have no effect here."""

import argparse
import re
import sys
from typing import NoReturn

from gardu_agent.access.in_job.caller import ToolError

_COUNTS = ["--nodes -N", "--ntasks -n", "--ntasks-per-node --tasks-per-node", "--cpus-per-task -c"]
# They choose among what the job has already, or ask for what every step gets.
_MET = ["--job-name -J", "--jobid", "--partition -p", "--account -A", "--qos -q"]
_MET_FLAGS = ["--unbuffered -u", "--quiet -Q", "--verbose -v", "--overcommit -O"]
_NOT_HONOURED = [
    *("--cpu-bind --cpu_bind", "--mem-bind", "--gpu-bind", "--accel-bind", "--hint", "--mpi"),
    *("--mem", "--mem-per-cpu", "--mem-per-gpu", "--cpus-per-gpu", "--threads-per-core"),
    *("--output -o", "--error -e", "--open-mode", "--distribution -m", "--time -t", "--wait -W"),
]
_ADVICE = {"--mpi": " Start an MPI program with mpirun, or each task is a world of its own."}
# Their values are optional, so they take one only after `=`.
_BARE = {"-K": "-K1", "--kill-on-bad-exit": "-K1"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ToolError(message)


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}(-[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text.partition("-")[0])


def _gpus(text: str) -> int:
    found = re.fullmatch(r"none|gpu(?::[A-Za-z][\w.-]*)?|(?:[\w.-]+:)*([0-9]+)", text)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GPUs")
    return int(found[1] or text != "none")


def _gres(text: str) -> int:
    if not re.fullmatch(r"none|gpu(:[^,]*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be honoured; only gpu can")
    return _gpus(text)


def read(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)  # Or it would trip on the command's.
    for names in _COUNTS:
        parser.add_argument(*names.split(), type=_count)
    for names in ("--gpus-per-node", "--gpus-per-task", "--gpus -G"):
        parser.add_argument(*names.split(), type=_gpus)
    parser.add_argument("--gres", dest="gpus_per_node", type=_gres)
    for names in ("--nodelist -w", "--exclude -x", "--chdir -D", "--export", *_MET, *_NOT_HONOURED):
        parser.add_argument(*names.split(), default="")
    for names in ("--label -l", "--overlap", "--exclusive", "--exact", *_MET_FLAGS):
        parser.add_argument(*names.split(), action="store_true")
    parser.add_argument("--relative", "-r", type=int, default=0)
    parser.add_argument("--kill-on-bad-exit", "-K", choices=["0", "1"], default="1")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options, unknown = parser.parse_known_args([_BARE.get(word, word) for word in arguments])
    if unknown:
        raise ToolError(f"{unknown[0].partition('=')[0]} cannot be honoured; remove it")
    if not options.command:
        raise ToolError("no command is given")
    command = arguments[-len(options.command) :]  # As it was typed.
    options.command = command[1:] if command[0] == "--" else command
    for name in (names.split()[0] for names in _NOT_HONOURED):
        if getattr(options, name[2:].replace("-", "_")) not in ("", "none"):
            advice = _ADVICE.get(name, "")
            print(f"[gardu] srun: {name} is not honoured.{advice}", file=sys.stderr, flush=True)
    return options
