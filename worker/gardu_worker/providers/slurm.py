"""One Slurm allocation for each attempt, with an agent on each of its nodes."""

import asyncio
import math
import re
import shlex

from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import Setup
from gardu_server.fleet.provisioning import UNSCHEDULABLE, Machine, Order
from gardu_worker.providers.base import WontStart, agent_options, last_words
from gardu_worker.providers.shells import run_here, run_there

_TIMEOUT_SECONDS = 60
_LOGS = '"$HOME"/.cache/gardu/slurm'
_SPARE_SECONDS = 8 * 3600  # For code, packages and outputs: a 405B model at 30 MB/s.
_ALIVE = {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED"}
# Slurm takes such a job, and leaves it pending for ever.
_NEVER = re.compile(r"Partition(Time|Node)Limit|(QOS|Assoc)Max\w*Per(Job|Node)\w*")


class SlurmProvider:
    def __init__(self, setup: Setup, settings: Settings) -> None:
        self._spec, self._slurm = setup.spec, setup.spec["slurm"]
        self._credentials = setup.credentials
        usual_seconds = _SPARE_SECONDS + settings.undelivered_rented_seconds
        self._spare_seconds = self._slurm.get("spare_time", usual_seconds)

    def create(self, order: Order) -> None:
        if self._states(order.machine):
            return
        tenant, name = order.tenant, order.machine.id
        options = [f"--gres={self._slurm['gres']}:{order.gpus_per_node}"]
        if tenant and tenant.longest_seconds:
            options.append(
                f"--time={math.ceil((tenant.longest_seconds + self._spare_seconds) / 60)}"
            )
        if self._spec["exclusive"] or (tenant and tenant.is_exclusive):
            options.append("--exclusive")
        if order.avoided_hosts:
            options.append(f"--exclude={','.join(order.avoided_hosts)}")
        options += self._slurm["options"]
        options += [f"--job-name={name}", f"--nodes={len(order.names)}", "--ntasks-per-node=1"]
        self._run(
            f"mkdir -p {_LOGS}\n"
            f"printf %s {shlex.quote(self._batch_script(order))} | "
            f"sbatch {shlex.join(options)} --no-requeue --chdir=/ --output={_LOGS}/{name}.log"
        )

    def check(self, order: Order) -> bool:
        states = self._states(order.machine)
        if not _ALIVE & states.keys():
            said = self._run(f"tail -n 8 {_LOGS}/{order.machine.id}.log 2>&1 || true")
            raise WontStart(f"its allocation is {min(states, default='gone')}: {last_words(said)}")
        for reason in filter(_NEVER.fullmatch, states.values()):
            raise WontStart(f"it is past one of Slurm's limits ({reason})", UNSCHEDULABLE)
        return "PENDING" in states

    def destroy(self, machine: Machine) -> None:
        name = shlex.quote(machine.id)
        self._run(f'scancel --user="$(id -un)" --name={name}\nrm -f {_LOGS}/{name}.log')

    def machines(self) -> list[Machine]:
        names = self._run(f"squeue --me --noheader --states={','.join(_ALIVE)} --format=%j")
        return [Machine(name, {}) for name in names.splitlines()]

    def _states(self, machine: Machine) -> dict[str, str]:
        """Each with its reason."""
        query = f"squeue --me --noheader --states=all --name={machine.id} --format=%T:%r"
        return dict(line.partition(":")[::2] for line in self._run(query).splitlines())

    def _batch_script(self, order: Order) -> str:
        # All tenants share the allocation's Unix user, so only the sandbox keeps them apart.
        options = agent_options(self._spec, order.gpus_per_node, "sandbox")
        if "shared_dir" in self._spec:
            options.append(f"--packages-dir={self._spec['shared_dir']}/packages")
        prefix = order.names[0].removesuffix("0")
        task = f"""set -e
set -- $GARDU_JOIN_TOKENS
shift "$SLURM_NODEID"
unset GARDU_JOIN_TOKENS
export GARDU_ENGINE_HOST=$SLURMD_NODENAME
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap : TERM
GARDU_JOIN_TOKEN=$1 {shlex.join([self._slurm["gardu"], "agent", *options])} \\
  --name={prefix}"$SLURM_NODEID" --data-dir="$folder"
"""
        return f"""#!/bin/bash -l
set -e
{self._slurm["setup"]}
export GARDU_JOIN_TOKENS={shlex.quote(" ".join(order.join_tokens))}
exec srun --whole --export=ALL --kill-on-bad-exit=1 sh -c {shlex.quote(task)}
"""

    def _run(self, lines: str) -> str:
        script = f"set -e\n{lines}\n"
        if login := self._slurm.get("login"):
            return asyncio.run(run_there(login, self._credentials, script, _TIMEOUT_SECONDS))
        return run_here(["sh", "-s"], script, {}, _TIMEOUT_SECONDS)
