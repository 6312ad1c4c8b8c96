"""What an attempt asks of Slurm."""

import math
import re
from collections.abc import Sequence
from typing import Any

from gardu_server.fleet.provisioning import ProviderRequest
from gardu_worker.providers.base import AGENT_MEMORY_MIB

# The options of each group exclude or replace each other.
_CPUS = ("--cpus-per-task", "--cpus-per-gpu", "-c")
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_SHARING = ("--exclusive", "--oversubscribe", "-s", "--mcs-label")


def build(
    spec: dict[str, Any], request: ProviderRequest, spare_seconds: int, config: str
) -> list[str]:
    """`config` is the output of `scontrol show config`."""
    job, of_pool = request.job, _without(spec["slurm"]["options"], _SHARING)
    options = [gres(spec, request)]
    if job and job.longest_seconds:
        options.append(f"--time={math.ceil((job.longest_seconds + spare_seconds) / 60)}")
    if request.avoided_hosts:
        options.append(f"--exclude={','.join(request.avoided_hosts)}")
    if job and job.millicpus:
        of_pool = _without(of_pool, _CPUS)
        options.append(f"--cpus-per-task={math.ceil(job.millicpus / 1000)}")
    if job and job.memory_mib:
        of_pool = _without(of_pool, _MEMORY)
        options.append(f"--mem={job.memory_mib + AGENT_MEMORY_MIB}M")
    # An agent in an allocation is seldom root, so it cannot keep organisations apart itself.
    wants_whole_nodes = spec["exclusive"] or "--exclusive" in spec["slurm"]["options"]
    if job and not (job.is_exclusive or wants_whole_nodes) and _separates_labels(config):
        options += ["--exclusive=mcs", f"--mcs-label={job.org_id}"]
    else:
        options.append("--exclusive")
    gang = [f"--nodes={len(request.names)}", "--ntasks-per-node=1"]
    return [*options, *of_pool, f"--job-name={request.machine.id}", *gang]


def gres(spec: dict[str, Any], request: ProviderRequest) -> str:
    return f"--gres={spec['slurm']['gres']}:{request.gpus_per_node}"


def _separates_labels(config: str) -> bool:
    """Other plugins label a job by its user, group or account, which all organisations share."""
    settings = dict(re.findall(r"^(MCS\w+) *= *(\S*)", config, re.MULTILINE))
    is_ignored = "noselect" in settings.get("MCSParameters", "").lower()
    return settings.get("MCSPlugin") in ("mcs/label", "label") and not is_ignored


def _without(options: Sequence[str], names: Sequence[str]) -> list[str]:
    kept, is_dropped = [], False
    for word in options:
        if word.startswith("-"):  # Any other word is the value of the option before it.
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            is_dropped = name in names
        if not is_dropped:
            kept.append(word)
    return kept
