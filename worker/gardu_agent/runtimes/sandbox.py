"""Runs a job under bubblewrap, as an unprivileged user, with the node's own software."""

import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gardu.messages import Message
from gardu_agent.hardware import infiniband
from gardu_agent.limits import sandbox_cgroups
from gardu_agent.runtimes import isolation
from gardu_agent.runtimes.base import (
    SYSTEM_PATH,
    CommandSpec,
    Mount,
    NetworkMode,
    Unusable,
    as_user,
)
from gardu_agent.storage.workspace import INSIDE
from gardu_agent.supervisor.client import Launch
from gardu_agent.supervisor.process_tree import first_process

_NETWORK_FILES = ("/etc/gai.conf", "/etc/hosts", "/etc/resolv.conf")
# A sysfs lists the interfaces of the network that it was mounted from, and UCX goes by that list.
_WITH_OWN_SYSFS = ("/bin/sh", "-c", 'mount -n -t sysfs sysfs /sys && exec "$@"', "sh")


class SandboxRuntime(isolation.IsolatingRuntime):
    name = "sandbox"
    _bwrap = "bwrap"
    _is_recent = True

    def __init__(self, exposed: Sequence[Path] = (), hidden: Sequence[Path] = ()) -> None:
        super().__init__(exposed, hidden)
        self._cgroups: dict[str, dict[str, str]] = {}  # Each command's folders, by its name.

    def probe(self) -> None:
        sandbox_cgroups.remove_abandoned()
        found = shutil.which("bwrap") or shutil.which("bwrap", path=SYSTEM_PATH)
        if found is None:
            raise Unusable(Message("agent.no_bubblewrap"))
        self._bwrap = found
        try:
            isolation.try_out(self, "bubblewrap")
        except Unusable:
            self._is_recent = False  # Before 0.8, or setuid, it lacks two of the options.
            isolation.try_out(self, "bubblewrap")

    def fallback_network(self, *, spans_nodes: bool, is_service: bool) -> NetworkMode:
        return NetworkMode.NONE if is_service and not spans_nodes else NetworkMode.HOST

    def create(self, spec: CommandSpec) -> None:
        isolation.write_accounts(spec, self.job_user or (os.geteuid(), os.getegid()), {})
        self._cgroups[spec.name] = sandbox_cgroups.create(spec.name, spec.limits, self.controllers)

    def charge_to(self, name: str, pid: int) -> None:
        sandbox_cgroups.add(self._cgroups.get(name, {}), pid)  # It may have just been cleaned.

    def launch(self, spec: CommandSpec, env: Mapping[str, str], layers: Sequence[Path]) -> Launch:
        self._write_env(spec, self.inherited(spec) | dict(env), layers)
        return self.launch_init(spec)

    def launch_init(self, spec: CommandSpec) -> Launch:
        shown = [*isolation.software_of_the_host(), *self._exposed]
        own = isolation.own_mounts(spec)
        cgroups = self._cgroups[spec.name]
        own += [Mount(folder, to) for to, folder in sandbox_cgroups.places_inside(cgroups).items()]
        inherited = set(map(Path, _NETWORK_FILES)) - {mount.target for mount in own}
        paths = [*shown, *filter(Path.exists, sorted(inherited))]
        shares_network = spec.network == NetworkMode.HOST
        # Outermost first: the job's /tmp would cover a Python that is installed below it.
        mounts = sorted([*own, *(Mount(p, p) for p in paths)], key=lambda m: len(m.target.parts))
        devices = spec.gpu_files + (infiniband.device_files() if spec.spans_nodes else [])
        argv = []
        if user := self.job_user:
            # That user could not reach the folders, so they are first laid out where it can.
            argv = [self._bwrap, "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/tmp"]
            argv += ["--ro-bind", self._bwrap, "/tmp/bwrap"]
            for number, mount in enumerate(mounts):
                argv += ["--bind", str(mount.source), f"/tmp/{number}"]
                mounts[number] = mount._replace(source=Path(f"/tmp/{number}"))
            if spec.network == NetworkMode.PRIVATE:  # Root then owns it, and the job joins it.
                argv += ["--unshare-net", *_WITH_OWN_SYSFS]
                shares_network = True
            argv += as_user(user, devices)
        argv += ["/tmp/bwrap" if user else self._bwrap, "--unshare-all"]
        argv += ["--share-net"] if shares_network else []
        argv += ["--hostname", spec.host_name] if spec.network == NetworkMode.PRIVATE else []
        argv += ["--unshare-user", "--disable-userns"] if self._is_recent else []
        argv += ["--die-with-parent", "--new-session", "--as-pid-1", "--proc", "/proc"]
        argv += ["--dev", "/dev"]
        # Not /sys/fs, where the cgroups and the disks of other jobs are listed.
        for folder in sorted(set(Path("/sys").glob("*")) - {Path("/sys/fs")}):
            argv += ["--ro-bind", str(folder), str(folder)]
        argv += ["--size", str(spec.limits.memory_bytes)] if self._is_recent else []
        argv += ["--tmpfs", "/dev/shm"]
        for source, target, is_writable in mounts:
            argv += ["--bind" if is_writable else "--ro-bind", str(source), str(target)]
        for folder in isolation.to_cover(self._hidden, shown):
            argv += ["--tmpfs", str(folder), "--remount-ro", str(folder)]
        for device in devices:
            argv += ["--dev-bind", device, device]
        argv += ["--remount-ro", "/dev", "--remount-ro", "/"]
        argv += ["--chdir", str(INSIDE / "work"), *isolation.init_argv(spec)]
        argv = [*sandbox_cgroups.entering(cgroups), *argv]
        return Launch(argv, {"PATH": SYSTEM_PATH}, spec.name, cgroups=sorted(set(cgroups.values())))

    def clean(self, name: str, log_tail: str = "") -> None:
        """It outlives a killed supervisor where the two are different users."""
        while pid := first_process(name):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        self._cgroups.pop(name, None)
        sandbox_cgroups.remove(name)
