"""What the steps of one attempt, and its workload, share."""

import asyncio
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from gardu.protocol.agent import Assignment, Protection, Software
from gardu_agent.command import RuntimeCommand, error_of
from gardu_agent.errors import Abandoned
from gardu_agent.limits import failures
from gardu_agent.network import addresses, ports
from gardu_agent.network.attempt_network import AttemptNetwork
from gardu_agent.network.job_ports import JobPorts
from gardu_agent.node import Node
from gardu_agent.runtimes.base import CommandSpec, Mount, NetworkMode, layers_in
from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import INSIDE, Workspace
from gardu_agent.supervisor.client import Options, SupervisorClient, masks_of
from gardu_agent.supervisor.log_writer import Masker

_SETUP_LOG_BYTES = 2**20


class SetupResult(NamedTuple):
    exit_code: int | None  # None if it ran out of time.
    lines: list[str]  # The end of its output.

    @property
    def tail(self) -> str:
        return "".join(f"\n  {line}" for line in self.lines[-15:])


def operator_variables(pattern: str) -> dict[str, str]:
    """The agent's own settings for reaching an index or a hub."""
    return {n: v for n, v in os.environ.items() if re.match(rf"(?i){pattern}|\w+_proxy$", n)}


class AttemptContext:
    def __init__(self, node: Node, assignment: Assignment, on_change: Callable[[], None]) -> None:
        self.node = node
        self.assignment = assignment  # Replaced each time that the server repeats it.
        self.on_change = on_change  # Has a report sent without waiting for a heartbeat.
        self.workspace = Workspace(node.data_dir / "attempts" / assignment.attempt_id)
        self.supervisor = SupervisorClient(self.workspace.control, self.workspace.progress_file)
        self.stopping = threading.Event()  # Ends the preparation.
        self.unwanted = threading.Event()  # Ends the delivery too.
        self.held_ports = ExitStack()
        self.network = AttemptNetwork(assignment.outbound)
        self.ports = JobPorts(self.workspace, self.supervisor, is_alone=node.runtime.is_single_use)
        self.log_prefix = f"[node {assignment.node_rank}] " if assignment.nodes > 1 else ""
        # The preparation fills these in.
        self.image: str | None = None
        self.mounts: dict[str, Mount] = {}
        self.lasting_layer: Path | None = None  # As the job sees it, inside another mount.
        self.variables: dict[str, str] = {}  # The job's `env` cannot replace them.
        self.software: Software | None = None  # None if it has only the agent's own.
        self.has_uv_lock = False
        self.pinned_packages: dict[str, str] | None = None  # The versions that pip has chosen.

    @property
    def layers(self) -> list[Path]:
        """Of the job's own command, with the topmost first."""
        return [*filter(None, [self.lasting_layer]), *layers_in(self.mounts)]

    def note(self, text: str) -> None:
        """Add a line to the job's log, while no command is writing to it."""
        with suppress(OSError), self.workspace.log_file.open("ab") as file:
            file.write(f"{self.log_prefix}[gardu] {text}\n".encode(errors="replace"))

    def masked(self, text: str) -> str:
        masker = Masker(masks_of(self.assignment.secrets))
        return masker.whole(text.encode(errors="replace")).decode(errors="replace")

    def mount_of(self, source: Path, name: str, *, is_writable: bool = True) -> Mount:
        """Its target is where the job sees it, whatever the runtime."""
        target = INSIDE / name if self.node.runtime.has_own_files else source
        return Mount(source, target, is_writable)

    def add_mount(
        self, source: Path, name: str, variable: str | None = None, *, is_writable: bool = True
    ) -> None:
        self.mounts[name] = self.mount_of(source, name, is_writable=is_writable)
        if variable:
            self.variables[variable] = str(self.mounts[name].target)

    def default_variables(self) -> dict[str, str]:
        return {
            "HOME": str(self.mounts["home"].target),
            "TMPDIR": str(self.mounts["/tmp"].target),
            "LANG": "C.UTF-8",
            "USER": "gardu",
            "PYTHONUNBUFFERED": "1",
        }

    def folder_variables(self) -> dict[str, str]:
        work, output = self.mounts["work"].target, self.mounts["output"].target
        return {"PWD": str(work), "GARDU_WORK_DIR": str(work), "GARDU_OUTPUT_DIR": str(output)}

    def cache_view(self) -> Path:
        """The attempt's own folder in the cache. It waits for a lock, so call it in a thread."""
        if not self.workspace.view_link.is_symlink():
            name = self.node.container_name(self.assignment.attempt_id)
            self.workspace.view_link.symlink_to(self.node.cache.new_view(name, self.workspace.root))
        return self.workspace.view

    def reserve_port(self) -> int:
        port, token = ports.reserve()
        self.held_ports.enter_context(token)
        return port

    def command_spec(
        self, name: str, command: str | list[str], mounts: Mapping[str, Mount]
    ) -> CommandSpec:
        """With the attempt's share of the node, no GPU, and no way to its other nodes."""
        node, job = self.node, self.assignment
        network = NetworkMode.PRIVATE
        if not node.has(Protection.NETWORK):
            network = node.runtime.fallback_network(spans_nodes=False, is_service=False)
        return CommandSpec(
            name,
            command,
            cwd=self.workspace.work,
            env_file=self.workspace.env_file,
            mounts=list(mounts.values()),
            limits=node.limits_of(job),
            image=self.image,
            network=network,
            host_name=addresses.host_name(job.node_rank),
            home=mounts["home"].target if "home" in mounts else None,
        )

    async def run_setup(
        self,
        command: list[str],
        env: Mapping[str, str],
        timeout_seconds: int,
        mounts: Mapping[str, Mount] | None = None,
    ) -> SetupResult:
        """Run a command before the meter starts: isolated, time-limited and with no GPU."""
        node, job, workspace = self.node, self.assignment, self.workspace
        if mounts is None:
            mounts = dict(self.mounts)
            if not node.runtime.hides_gpus:  # So no program of the customer's may run yet.
                mounts.pop("packages", None)
        spec = self.command_spec(node.setup_container_name(job.attempt_id), command, mounts)
        env = self.default_variables() | dict(env) | {"CUDA_VISIBLE_DEVICES": ""}
        file_tree.remove(workspace.setup)
        workspace.setup.mkdir()
        supervisor = SupervisorClient(workspace.setup)
        # Nothing tells this supervisor that it is still wanted, so its cut-off is the limit.
        options = Options(timeout_seconds, 0, _SETUP_LOG_BYTES, masks_of(job.secrets))
        setup = RuntimeCommand(node.runtime, spec, supervisor, options, self.network)
        try:
            await setup.create(job)
            await setup.confine(job, self.stopping)
            supervisor.keep_alive()  # Its time counts from here.
            setup.start(node.runtime.launch(spec, env, layers_in(mounts)))
            ending = asyncio.create_task(supervisor.ended())
            while not ending.done():
                await asyncio.wait([ending], timeout=0.1)
                if self.stopping.is_set():
                    supervisor.stop(0)
        finally:
            await supervisor.abort()
            await self.network.close()
            text = supervisor.last_output()
            failure = await asyncio.to_thread(node.runtime.clean, spec.name, text)
        status, lines = ending.result(), text.splitlines()
        if status.exit_code == 0 and not status.interrupted:
            return SetupResult(0, lines)
        if self.stopping.is_set():
            raise Abandoned
        if status.passed_limit:
            failure = failures.of_limit(*status.passed_limit)
        if failure:
            raise error_of(failure)
        return SetupResult(None if status.trouble == "cut_off" else status.exit_code or 1, lines)
