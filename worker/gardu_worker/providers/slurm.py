"""One Slurm allocation for each attempt, with an agent on each of its nodes."""

import asyncio
import re
import shlex

from gardu.messages import Message
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import UNSCHEDULABLE, Machine, ProviderRequest
from gardu_worker.providers import sbatch_options
from gardu_worker.providers.base import StartFailed, agent_options, output_tail
from gardu_worker.providers.shells import run_locally, run_over_ssh

_TIMEOUT_SECONDS = 60
_LOGS = '"$HOME"/.cache/gardu/slurm'
_SPARE_SECONDS = 8 * 3600  # For code, packages and outputs: a 405B model at 30 MB/s.
_ALIVE = {"PENDING", "CONFIGURING", "RUNNING", "SUSPENDED"}
# Slurm takes such a job, and leaves it pending for ever.
_OVER_LIMIT = re.compile(r"Partition(Time|Node)Limit|(QOS|Assoc)Max\w*Per(Job|Node)\w*")


class SlurmProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, self._slurm = config.spec, config.spec["slurm"]
        self._credentials = config.credentials
        usual_seconds = _SPARE_SECONDS + settings.undelivered_rented_seconds
        self._spare_seconds = self._slurm.get("spare_time", usual_seconds)

    def create(self, request: ProviderRequest) -> None:
        if self._states(request.machine):
            return
        name, config = request.machine.id, self._run("scontrol show config")
        options = sbatch_options.build(self._spec, request, self._spare_seconds, config)
        self._run(
            f"mkdir -p {_LOGS}\n"
            f"printf %s {shlex.quote(self._batch_script(request))} | "
            f"sbatch {shlex.join(options)} --no-requeue --chdir=/ --output={_LOGS}/{name}.log"
        )

    def check(self, request: ProviderRequest) -> bool:
        states = self._states(request.machine)
        if not _ALIVE & states.keys():
            output = self._run(f"tail -n 8 {_LOGS}/{request.machine.id}.log 2>&1 || true")
            state = min(states) if states else Message("fleet.gone")
            raise StartFailed(Message("fleet.slurm_ended", state=state, log=output_tail(output)))
        for reason in states.values():
            if _OVER_LIMIT.fullmatch(reason):
                raise StartFailed(Message("fleet.slurm_limit", limit=reason), UNSCHEDULABLE)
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

    def _batch_script(self, request: ProviderRequest) -> str:
        # All tenants share the allocation's Unix user, so only the sandbox keeps them apart.
        options = agent_options(self._spec, request.gpus_per_node, "sandbox")
        if "shared_dir" in self._spec:
            options.append(f"--packages-dir={self._spec['shared_dir']}/packages")
        if request.job and request.job.memory_mib:  # The agent's own has been added to `--mem`.
            options.append(f"--memory={request.job.memory_mib}MiB")
        prefix = request.names[0].removesuffix("0")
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
        # An exclusive allocation holds all of a machine's GPUs. The agent must see only its own.
        gres = shlex.quote(sbatch_options.gres(self._spec, request))
        return f"""#!/bin/bash -l
set -e
{self._slurm["setup"]}
export GARDU_JOIN_TOKENS={shlex.quote(" ".join(request.join_tokens))}
exec srun --whole {gres} --export=ALL --kill-on-bad-exit=1 sh -c {shlex.quote(task)}
"""

    def _run(self, lines: str) -> str:
        script = f"set -e\n{lines}\n"
        if login := self._slurm.get("login"):
            return asyncio.run(run_over_ssh(login, self._credentials, script, _TIMEOUT_SECONDS))
        return run_locally(["sh", "-s"], script, {}, _TIMEOUT_SECONDS)
