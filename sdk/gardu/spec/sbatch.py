"""Turns a Slurm script's directives into a job's fields, and names those that it cannot honour."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gardu.errors import InputError
from gardu.spec import sbatch_directives
from gardu.spec.loading import build_spec
from gardu.spec.sbatch_directives import CLUSTER_NAME, CLUSTER_VARIABLE, Directive
from gardu.spec.sweep import MAX_SWEEP_JOBS

# Without these, something else would run, or it would run too soon.
_REFUSED = {
    "begin": "submit the job when it is to start",
    "chdir": "the job starts in the folder that is uploaded; choose that with --code",
    "container": "give --image",
    "container-image": "give --image",
    "container-mounts": "give --volume",
    "dependency": "give --after JOB",
    "export-file": "give --env NAME=VALUE",
    "hold": "submit the job when it is to start",
    "input": "redirect the input in the script",
    "test-only": "give --dry-run or --estimate",
    "tres-per-task": "write --gpus-per-task and --cpus-per-task",
    "wrap": "write the command in the script",
}
_ADVICE = {
    "account": "--project chooses who pays",
    "constraint": "--gpu-type and --region choose the nodes",
    "error": "see gardu logs",
    "exclusive": "a job with no GPU shares its nodes; give --cpus and --memory",
    "mail-type": "see gardu webhook",
    "no-requeue": "a job restarts after the platform's fault",
    "output": "see gardu logs",
    "partition": "--gpu-type and --region choose the nodes",
    "qos": "see --tier and --priority",
    "reservation": "give --reservation",
    "signal": "a job gets SIGTERM at its time limit, and then its grace period",
}
_UNREAD = "ignored, as by sbatch: a directive starts its line, above the first command"
_USES_THE_CLUSTERS_SOFTWARE = re.compile(
    r"\s*((module|ml) +[\w-]|(conda|mamba|source|\.) +activate\b|(source|\.) +[/~]\S*/activate\b)"
)
_NO_SOFTWARE = (
    "a job lacks the cluster's modules and environments; "
    "remove the line, and give --package or --image"
)
_MIB_PER_UNIT = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}
_COUNT = "[1-9][0-9]{0,5}"
_NUMBER = "[0-9]{1,9}"


class BatchScript:
    """`fields` are the job's. `notes` name all that the script asks for and does not get."""

    def __init__(self, text: str, flags: Mapping[str, Any], name: str = "job") -> None:
        """`flags` replace its directives, as sbatch's own options do."""
        header = sbatch_directives.read(text)
        self._left = header.directives
        self._notes = [(line, f"line {line}: {_UNREAD}") for line in header.unread_lines]
        self._env = {CLUSTER_VARIABLE: CLUSTER_NAME}
        self.fields: dict[str, Any] = {"name": name, "launch": "head"}
        self._read_size(flags)
        self._read_time()
        self._read_array()
        self._read_the_rest()
        for number, line in enumerate(text.split("\n"), 1):
            if "image" not in flags and _USES_THE_CLUSTERS_SOFTWARE.match(line):
                self._notes.append((number, f"line {number}: {_NO_SOFTWARE}"))
        self._env["SLURM_JOB_NAME"] = flags.get("name", self.fields["name"])
        self.fields |= {**flags, "env": self._env | flags.get("env", {})}

    @property
    def notes(self) -> list[str]:
        return [text for _, text in sorted(self._notes)]

    def _read_size(self, flags: Mapping[str, Any]) -> None:
        tasks = self._count("ntasks", "SLURM_NTASKS")
        per_node = self._count("ntasks-per-node", "SLURM_NTASKS_PER_NODE")
        asked_nodes = self._nodes() or (math.ceil(tasks / per_node) if tasks and per_node else 1)
        nodes = self.fields["nodes"] = max(1, flags.get("nodes", asked_nodes))
        if tasks and nodes != asked_nodes:  # Each node keeps its share.
            tasks = math.ceil(tasks / asked_nodes) * nodes
            self._env["SLURM_NTASKS"] = str(tasks)
        per_node = math.ceil(tasks / nodes) if tasks else per_node or 1
        asked_gpus = self._gpus(asked_nodes, per_node)
        gpus = self.fields["gpus_per_node"] = flags.get("gpus_per_node", asked_gpus)
        if 0 < gpus < asked_gpus and "exclusive" in self._left:
            self._note(self._left.pop("exclusive"), "not honoured; --gpus asks for part of a node")
        if not gpus and "gpus_per_node" not in flags:  # On some clusters, a partition implies them.
            self._notes.append((0, "it asks for no GPU, and gets none unless you give --gpus"))
        cpus = self._count("cpus-per-task", "SLURM_CPUS_PER_TASK") * per_node
        cpus = cpus or self._count("cpus-per-gpu", "SLURM_CPUS_PER_GPU") * gpus
        if cpus or not gpus:
            self.fields["cpus"] = cpus or per_node
        for name, times in ("mem", 1), ("mem-per-cpu", cpus or per_node), ("mem-per-gpu", gpus):
            if "memory" not in self.fields and name in self._left:
                self._read_memory(self._left.pop(name), times)
        self._follow(flags, per_node)

    def _follow(self, flags: Mapping[str, Any], tasks_per_node: int) -> None:
        """A script sizes its work by these variables, so an option changes them too."""
        if "cpus" in flags and "SLURM_CPUS_PER_TASK" in self._env:
            cpus = build_spec({"command": "true", "cpus": flags["cpus"]}).cpus or 1
            self._env["SLURM_CPUS_PER_TASK"] = str(max(1, int(cpus / tasks_per_node)))
        if "gpus_per_node" in flags and "SLURM_GPUS_PER_TASK" in self._env:
            self._env["SLURM_GPUS_PER_TASK"] = str(flags["gpus_per_node"] // tasks_per_node)
        if "memory" in flags:
            self._env.pop("SLURM_MEM_PER_NODE", None)

    def _count(self, name: str, variable: str) -> int:
        """0 if it is not given."""
        if name not in self._left:
            return 0
        self._env[variable] = _matched(self._left.pop(name), _COUNT, "a number, such as 2")[0]
        return int(self._env[variable])

    def _nodes(self) -> int:
        given = self._left.pop("nodes", None)
        if given is None:
            return 0
        least, most = _matched(given, f"({_COUNT})(?:-({_COUNT}))?", "a number, such as 2").groups()
        if most not in (None, least):
            self._note(given, f"the job gets {least}, the least of the range")
        return int(least)

    def _gpus(self, nodes: int, tasks_per_node: int) -> int:
        counts = []
        if given := self._left.pop("gres", None):
            for entry in given.value.split(","):
                kind, _, rest = entry.removeprefix("gres:").removeprefix("gres/").partition(":")
                if kind == "gpu":
                    is_counted = rest.rpartition(":")[2].isdigit()
                    value = rest if is_counted else f"{rest}:1".lstrip(":")
                    counts.append(self._gpu_count(given._replace(value=value)))
                else:
                    self._note(given, f"{entry} is not honoured")
        if given := self._left.pop("gpus-per-node", None):
            counts.append(self._gpu_count(given))
        if given := self._left.pop("gpus", None):
            total = self._gpu_count(given)
            if total % nodes:
                raise InputError(given.remark(f"{total} GPUs do not divide among {nodes} nodes"))
            counts.append(total // nodes)
        if given := self._left.pop("gpus-per-task", None):
            each = self._gpu_count(given)
            self._env["SLURM_GPUS_PER_TASK"] = str(each)
            counts.append(each * tasks_per_node)
        return max(counts, default=0)

    def _gpu_count(self, given: Directive) -> int:
        kind, count = _matched(given, rf"(?:([\w.-]+):)?({_NUMBER})", "a number of GPUs").groups()
        if kind:
            self._note(given, f"the type {kind} is not honoured; give --gpu-type")
        return int(count)

    def _read_memory(self, given: Directive, times: int) -> None:
        pattern = f"(?i)({_NUMBER})(?:([KMGT])(?:i?B)?)?"
        number, unit = _matched(given, pattern, "a size, such as 16G").groups("")
        size_mib = math.ceil(int(number) * _MIB_PER_UNIT[unit.upper()]) * times
        if size_mib:
            self.fields["memory"] = f"{size_mib}MiB"
            self._env["SLURM_MEM_PER_NODE"] = str(size_mib)
        elif "exclusive" not in self._left or not self.fields["gpus_per_node"]:
            self._note(given, "not honoured; the job gets the usual share unless you give --memory")

    def _read_time(self) -> None:
        given = self._left.pop("time", None)
        if given is None or given.value.lower() in ("infinite", "unlimited", "-1"):
            return
        pattern = f"(?:({_NUMBER})-)?({_NUMBER}(?::{_NUMBER}){{0,2}})"
        days, clock = _matched(given, pattern, "MINUTES, HH:MM:SS or DAYS-HH:MM:SS").groups()
        parts = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86400 + sum(n * s for n, s in zip(parts, units, strict=False))
        if seconds:  # Slurm counts whole minutes.
            self.fields["max_runtime"] = math.ceil(seconds / 60) * 60

    def _read_array(self) -> None:
        given = self._left.pop("array", None)
        if given is None:
            return
        one = f"{_NUMBER}(?:-{_NUMBER}(?::{_COUNT})?)?"
        example = "indexes, such as 0-15, 1,3,5-7 or 0-15:4%2"
        ranges, most = _matched(given, f"({one}(?:,{one})*)(?:%({_COUNT}))?", example).groups()
        indexes: set[int] = set()
        for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", ranges):
            found = range(int(first), int(last or first) + 1, int(step or 1))
            if not found:
                raise InputError(given.remark(f"{first}-{last} runs backwards"))
            indexes.update(found[: MAX_SWEEP_JOBS + 1])
            if len(indexes) > MAX_SWEEP_JOBS:
                raise InputError(given.remark(f"a sweep has at most {MAX_SWEEP_JOBS} jobs"))
        grid = {"SLURM_ARRAY_TASK_ID": list(map(str, sorted(indexes)))}
        self.fields["sweep"] = {"grid": grid, "max_concurrent": most and int(most)}
        self._env |= {
            "SLURM_ARRAY_TASK_COUNT": str(len(indexes)),
            "SLURM_ARRAY_TASK_MIN": str(min(indexes)),
            "SLURM_ARRAY_TASK_MAX": str(max(indexes)),
            "SLURM_ARRAY_TASK_STEP": step if step and "," not in ranges else "1",
        }

    def _read_the_rest(self) -> None:
        for name, given in self._left.items():
            if name == "job-name":
                self.fields["name"] = given.value[:100]
            elif name == "exclusive" and self.fields["gpus_per_node"]:
                self.fields["exclusive"] = True
            elif name == "export":
                self._read_export(given)
            elif name in _REFUSED and (name, given.value.rstrip("/")) != ("chdir", "."):
                raise InputError(
                    given.remark(f"cannot be honoured; remove it, and {_REFUSED[name]}")
                )
            elif name not in ("chdir", "requeue", "wait-all-nodes"):  # Every job has these.
                advice = f"; {_ADVICE[name]}" if name in _ADVICE else ""
                self._note(given, f"not honoured{advice}")

    def _read_export(self, given: Directive) -> None:
        for entry in given.value.split(","):
            name, equals, value = entry.partition("=")
            if equals:
                self._env[name] = value
            elif name.upper() not in ("NONE", "NIL"):
                self._note(given, f"{name} is not honoured; give --env NAME=VALUE")

    def _note(self, given: Directive, text: str) -> None:
        self._notes.append((given.line, given.remark(text)))


def _matched(given: Directive, pattern: str, expected: str) -> re.Match[str]:
    found = re.fullmatch(pattern, given.value, re.ASCII)
    if found is None:
        raise InputError(given.remark(f"cannot read {given.value[:40]!r}; write {expected}"))
    return found
