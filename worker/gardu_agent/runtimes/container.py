"""Runs a job in a Docker or Podman container."""

import json
import os
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import structlog

from gardu.messages import Message
from gardu.protocol.agent import Assignment, Failure
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.hardware import infiniband
from gardu_agent.hardware.vendor import Gpu, Vendor
from gardu_agent.limits import failures, resources
from gardu_agent.runtimes import agent_python, isolation
from gardu_agent.runtimes.base import CommandSpec, Mount, NetworkMode, Unusable, device_groups
from gardu_agent.runtimes.engine import Engine, EngineError, Pull
from gardu_agent.runtimes.images import PulledImages
from gardu_agent.storage.workspace import INSIDE
from gardu_agent.supervisor.client import Launch

log = structlog.get_logger()

NETWORK = "gardu-jobs"
_EMPTY_IMAGE = "localhost/gardu-empty"  # The node's own software is mounted into it.
# For an image that sets none.
_ENGINES_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NO_TOOLKIT = re.compile(r"could not select device driver|CDI|nvidia-container|GPU vendor")


class ContainerRuntime(isolation.IsolatingRuntime):
    name = "container"
    can_lock_memory = True

    def __init__(self, exposed: Sequence[Path] = (), hidden: Sequence[Path] = ()) -> None:
        super().__init__(exposed, hidden)
        self._env_by_image: dict[str, dict[str, str]] = {}
        self._accounts_by_image: dict[str, dict[str, str]] = {}

    def probe(self) -> None:
        self._engine = Engine.find()
        try:
            isolation.try_out(self, self._engine.name)
        except Unusable:
            self.can_lock_memory = False  # The engine itself may lack the right.
            isolation.try_out(self, self._engine.name)

    def probe_gpus(self, vendor: Vendor, gpus: Sequence[Gpu]) -> None:
        arguments = vendor.engine_arguments(gpus[:1], self._engine.name)
        try:  # It always fails, for the image is empty. The question is where.
            self._engine.run("run", "--rm", "--network=none", *arguments, _EMPTY_IMAGE, "/absent")
        except EngineError as error:
            if _NO_TOOLKIT.search(str(error)):
                reason = Message("agent.no_gpu_in_container", cause=str(error))
                raise Unusable(reason, Message("agent.install_the_toolkit")) from None

    def keep_image_records(self, folder: Path) -> None:
        self._images = PulledImages(self._engine, folder)

    def collect_images(self, ids_in_use: Collection[str], *, is_disk_short: bool) -> None:
        self._images.collect(ids_in_use, is_disk_short=is_disk_short)

    def fetch_image(
        self, assignment: Assignment, scratch: Path, give_up: threading.Event
    ) -> str | None:
        self._images.set_pool_image(assignment.pool_image)
        name = assignment.image or assignment.pool_image
        if name is None:
            return None
        local = self._engine.local_image(name)
        pull = Pull(name, time.monotonic() + assignment.install_timeout_seconds, give_up)
        if name == assignment.pool_image:
            try:
                if local is None:
                    with self._images.pulling(name):
                        self._engine.pull(pull)
            except AttemptError as error:
                raise NodeError(error.failure.message) from None
        elif local is None or local.is_from_a_registry:
            # Even if it is here: it may be another customer's, and only the registry can say.
            with self._images.pulling(name):
                self._engine.pull_as_a_customer(pull, assignment.registry_login, scratch)
        local = self._engine.local_image(name)
        if local is None:
            raise EngineError(f"the image {name} is gone")
        self._images.mark_as_used([local.id])
        self._env_by_image[local.id] = {"PATH": _ENGINES_PATH} | local.env
        return local.id

    def fallback_network(self, *, spans_nodes: bool, is_service: bool) -> NetworkMode:
        is_host = spans_nodes or os.environ.get("GARDU_CONTAINER_NETWORK") == "host"
        return NetworkMode.HOST if is_host else NetworkMode.ENGINE

    def create(self, spec: CommandSpec) -> None:
        self.clean(spec.name)
        if spec.image is None and self._engine.local_image(_EMPTY_IMAGE) is None:
            self._engine.run("import", "-", _EMPTY_IMAGE, given="\0" * 10240)  # An empty tar file.
        isolation.write_accounts(spec, self._ids(), self._accounts_of_image(spec))
        shell, *arguments = isolation.init_argv(spec)
        self._engine.run(
            *("create", f"--name={spec.name}", "--pull=never", "--label=gardu=job"),
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--no-healthcheck"),
            *("--log-driver=none", "--oom-score-adj=1000", "--init=false"),
            "--read-only",  # So that all it writes is in folders that the agent measures.
            *self._network(spec),
            *self._user(),
            *self._limits(spec),
            *self._devices(spec),
            *self._mounts(spec),
            *(f"--workdir={INSIDE}/work", f"--entrypoint={shell}"),
            *(spec.image or _EMPTY_IMAGE, *arguments),
        )

    def _accounts_of_image(self, spec: CommandSpec) -> dict[str, str]:
        """Its programs may look up its users. They are read from a container that never starts."""
        if spec.image is None:
            return {}
        if spec.image not in self._accounts_by_image:
            self._engine.run(
                *("create", f"--name={spec.name}", "--pull=never", "--label=gardu=job"),
                *("--network=none", "--entrypoint=/bin/sh"),
                *(*self._volumes_in_memory(spec.image, ()), spec.image),
            )
            try:
                self._accounts_by_image[spec.image] = {
                    name: self._engine.read_small_file(spec.name, f"/etc/{name}")
                    for name in isolation.ACCOUNT_FILES
                }
            finally:
                self.clean(spec.name)
        return self._accounts_by_image[spec.image]

    def inherited(self, spec: CommandSpec) -> dict[str, str]:
        return self._env_by_image[spec.image] if spec.image else super().inherited(spec)

    def launch(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> Launch:
        self._write_env(spec, ({} if spec.image else self.inherited(spec)) | dict(env), layers)
        return self.launch_init(spec)

    def launch_init(self, spec: CommandSpec) -> Launch:
        program = self._engine.program
        argv = [program, "start", "--attach", spec.name]
        return Launch(argv, self._engine.env, spec.name, [program, "kill", spec.name])

    def python_argv(self, module: str, job: Assignment) -> list[str]:
        if job.image or job.pool_image:
            return agent_python.argv(module, agent_python.IN_IMAGE)
        return super().python_argv(module, job)

    def clean(self, name: str, log_tail: str = "") -> Failure | None:
        try:
            [container] = json.loads(self._engine.run("container", "inspect", name))
        except EngineError as error:
            if "no such" in str(error).lower():
                return None
            container = {"State": {"Error": str(error)}}
        state = container["State"]
        at_once = ["--time=0"] if self._engine.name == "podman" else []
        try:
            self._engine.run("rm", "--force", "--volumes", *at_once, name)
        except EngineError as error:
            log.warning("a container could not be removed", name=name, error=str(error))
        memory_bytes = container.get("HostConfig", {}).get("Memory")
        if memory_bytes and state.get("OOMKilled") and state.get("ExitCode") == 137:
            # Process 1 may have been the one, and then its cgroup was gone at once.
            return failures.of_limit("memory", memory_bytes)
        problem = state.get("Error") or ("it lost the container" if state.get("Running") else "")
        if state.get("Status") in ("created", "configured", "initialized"):
            # Podman keeps no error.
            problem = problem or log_tail[-500:].strip() or "it did not start"
        if "/bin/sh" in problem:
            message = Message("agent.image_has_no_shell")
            return Failure(code="image_error", message=message, retriable=False)
        message = Message("agent.container_engine_failed", output=problem[:500])
        return Failure(code="node_error", message=message, platform_fault=True) if problem else None

    def _network(self, spec: CommandSpec) -> list[str]:
        if spec.network == NetworkMode.PRIVATE:
            return ["--network=none", f"--hostname={spec.host_name}"]
        if spec.network == NetworkMode.ENGINE:
            return [f"--network={self.engine_network}"]
        return ["--network=host" if spec.network == NetworkMode.HOST else "--network=none"]

    @cached_property
    def engine_network(self) -> str:
        """One on which containers reach the world, and not each other."""
        engine = self._engine
        if chosen := os.environ.get("GARDU_CONTAINER_NETWORK"):
            return chosen
        if engine.name == "podman":
            return "private" if engine.is_rootless else "slirp4netns"
        apart = "--opt=com.docker.network.bridge.enable_icc=false"
        with suppress(EngineError):  # Another agent may be making it too.
            if NETWORK not in engine.run("network", "ls", "--format={{.Name}}").split():
                engine.run("network", "create", apart, NETWORK)
        found = engine.run("network", "ls", "-q", f"--filter=name=^{NETWORK}$").split()
        if not found:
            log.warning("jobs on one node get no network; set GARDU_CONTAINER_NETWORK")
        return min(found, default="none")

    def _ids(self) -> tuple[int, int]:
        """Of the job's user and group, as the container sees them."""
        if self._engine.is_rootless and self._engine.name == "docker":
            return 0, 0  # Outside, that is the agent's own user.
        return self.job_user or (os.geteuid(), os.getegid())

    def _user(self) -> list[str]:
        user, group = self._ids()
        keep = ["--userns=keep-id"] * (self._engine.is_rootless and self._engine.name == "podman")
        return [f"--user={user}:{group}", *keep]

    def _limits(self, spec: CommandSpec) -> list[str]:
        limits, memory_bytes = spec.limits, spec.limits.memory_bytes
        options = {
            "cpu": [f"--cpus={limits.cpus:.3f}", f"--cpu-shares={resources.cpu_shares(limits)}"],
            "memory": [f"--memory={memory_bytes}", f"--memory-swap={memory_bytes}"],
            "pids": [f"--pids-limit={limits.processes}"],
        }
        return [
            *(option for controller in sorted(self.controllers) for option in options[controller]),
            f"--shm-size={memory_bytes}",  # What is put there counts as its memory.
            "--cgroupns=private",
            *["--ulimit=memlock=-1:-1"] * self.can_lock_memory,
        ]

    def _devices(self, spec: CommandSpec) -> list[str]:
        files = infiniband.device_files() if spec.spans_nodes else []
        if spec.vendor and spec.gpus and spec.image:
            arguments = spec.vendor.engine_arguments(spec.gpus, self._engine.name)
        else:
            # An image may say `all`, which NVIDIA's runtime obeys where it is the default.
            arguments = ["--env=NVIDIA_VISIBLE_DEVICES=void"]
            files += spec.gpu_files
        groups = list(map(str, device_groups([*files, *spec.gpu_files])))
        if groups and self._engine.is_rootless and self._engine.name == "podman":
            groups = ["keep-groups"]  # There a number would mean another group.
        arguments += [f"--group-add={group}" for group in groups]
        return arguments + [f"--device={file}" for file in files]

    def _mounts(self, spec: CommandSpec) -> list[str]:
        shown = [*([] if spec.image else isolation.software_of_the_host()), *self._exposed]
        mounts = [*isolation.own_mounts(spec), *(Mount(path, path) for path in shown)]
        covered = isolation.to_cover(self._hidden, shown)
        if spec.image:
            lent, inside = agent_python.paths(), partial(agent_python.below, agent_python.IN_IMAGE)
            mounts += [Mount(path, inside(path)) for path in lent]
            covered += map(inside, isolation.to_cover(self._hidden, lent))
        arguments = []
        for source, target, is_writable in mounts:
            access = [] if is_writable else ["readonly"]
            arguments.append(_mount("bind", f"source={source}", f"target={target}", *access))
        if spec.image:
            arguments += self._volumes_in_memory(spec.image, mounts)
        cover = "notmpcopyup" if self._engine.name == "podman" else "ro"
        return arguments + [f"--tmpfs={p}:{cover}" for p in covered]

    def _volumes_in_memory(self, image_id: str, mounts: Sequence[Mount]) -> list[str]:
        """The engine would put an image's volumes on the node's disk, where they have no limit."""
        image = self._engine.local_image(image_id)
        volumes = {Path("/", volume) for volume in (image.volumes if image else ())}
        volumes -= {mount.target for mount in mounts}
        return [_mount("tmpfs", f"target={volume}") for volume in sorted(volumes)]


def _mount(kind: str, *fields: str) -> str:
    """The engine reads it as a line of CSV."""
    quoted = ('"{}"'.format(f.replace('"', '""')) if re.search('[,"\n]', f) else f for f in fields)
    return f"--mount=type={kind},{','.join(quoted)}"
