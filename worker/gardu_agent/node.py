"""What an agent knows about its machine."""

import os
import secrets
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil

from gardu.client.transport import Transport
from gardu.errors import InputError
from gardu.messages import Message
from gardu.protocol.agent import (
    Allocatable,
    Assignment,
    Hardware,
    Hello,
    MissingProtection,
    Protection,
    Spare,
)
from gardu_agent.hardware import infiniband
from gardu_agent.hardware.discovery import Inventory, wiring_of
from gardu_agent.hardware.vendor import Gpu
from gardu_agent.limits import resources
from gardu_agent.limits.resources import Limits
from gardu_agent.limits.scratch import ScratchDisks
from gardu_agent.runtimes.base import Runtime
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.package_cache import PackageCache
from gardu_agent.storage.shared_mount import SharedMount
from gardu_agent.storage.undelivered import UndeliveredFiles
from gardu_agent.storage.workspace import make_passable

_VERSION = version("gardu")
_READS_OF_AN_ID = 100
_CACHES_MOUNT_FRACTION = 0.25  # The rest of a shared mount is for what cannot be fetched again.


@dataclass
class Node:
    name: str
    data_dir: Path
    shared_dir: Path | None
    packages: PackageCache
    cache: Cache
    inventory: Inventory
    runtime: Runtime
    server: Transport
    missing_protections: list[MissingProtection]
    limits: Limits  # Of all its jobs together.
    address: str | None = None  # Where the other nodes reach this one.
    scratch: ScratchDisks | None = None
    spare: Spare = field(default_factory=Spare)

    def __post_init__(self) -> None:
        vendor = self.inventory.vendor
        self.links = vendor.links(self.inventory.gpus) if vendor else None
        self._driver = vendor.driver_version() if vendor else ""
        self._most_cpus = resources.of_this_process().cpus
        self._mount_id = _id_of_mount(self.shared_dir) if self.shared_dir else None
        self.warm_cache = self._warm_cache()
        user = self.runtime.job_user
        self.mount = SharedMount(self.shared_dir, self.server, user) if self.shared_dir else None
        if self.mount and self.runtime.is_single_use:
            self.mount.protect_pods_folders()
        own = Path("undelivered", self.name)  # Agents may share a cache.
        self.undelivered = UndeliveredFiles(self.server, self.data_dir / own, self.cache.root / own)

    def _warm_cache(self) -> Cache:
        """For what jobs download and compile. On a shared mount, the next job may be anywhere."""
        if self.shared_dir is None or self.runtime.is_single_use:  # A pod sees only parts of it.
            return self.cache
        root = self.shared_dir / "caches"
        make_passable(root)
        share_bytes = round(shutil.disk_usage(root).total * _CACHES_MOUNT_FRACTION)
        return Cache(root, min(self.cache.limit_bytes, share_bytes))

    def has(self, protection: Protection) -> bool:
        """Whether the agent itself gives it to a job. In a pod, Kubernetes does."""
        is_missing = any(one.protection == protection for one in self.missing_protections)
        return self.runtime.has_own_files and not is_missing

    def gpu_shares_of(self, assignment: Assignment) -> float:
        """How many GPUs' shares of the disk and the processes it gets. With none, by its cpus."""
        if assignment.devices:
            return len(assignment.devices)
        return self.inventory.count * (assignment.cpus or 0) / (self.limits.cpus + self.spare.cpus)

    def limits_of(self, assignment: Assignment) -> Limits:
        gpu_fraction = self.gpu_shares_of(assignment) / self.inventory.count
        return resources.of_job(assignment, gpu_fraction, self.limits, self._most_cpus)

    def gpus_of(self, assignment: Assignment) -> list[Gpu]:
        gpus = self.inventory.gpus
        return [gpus[device] for device in assignment.devices] if gpus else []

    def container_name(self, attempt_id: str) -> str:
        # With the node's name, since two agents may share one container engine.
        return f"gardu-{self.name.lower()}-{attempt_id}"

    def setup_container_name(self, attempt_id: str) -> str:
        # An upgraded agent removes its predecessor's by this name.
        return f"{self.container_name(attempt_id)}-chore"

    def shared_checkpoints(self, job_id: str) -> Path:
        return (self.shared_dir or self.data_dir) / "checkpoints" / job_id

    def hello(self, fault: Message | None) -> Hello:
        hardware = None
        if gpus := self.inventory.gpus:
            ports = [port for port in infiniband.ports() if port.is_active]
            hardware = Hardware(
                model=gpus[0].model,
                memory_mib=gpus[0].memory_mib,
                power_limit_watts=gpus[0].power_limit_watts,
                driver=self._driver,
                links=self.links,
                infiniband=[f"{port.name} at {port.rate_gbit:g} Gbit/s" for port in ports],
            )
        return Hello(
            gpu_type=self.inventory.gpu_type,
            gpus=self.inventory.count,
            address=self.address or "",
            wiring=wiring_of(self.links) if self.links else None,
            version=_VERSION,
            runtime=self.runtime.name,
            hardware=hardware,
            host_memory_mib=psutil.virtual_memory().total // 2**20,
            fault=fault,
            has_shared_dir=self.shared_dir is not None,
            mount_id=self._mount_id,
            host=os.environ.get("GARDU_ENGINE_HOST") or None,
            missing_protections=self.missing_protections,
            allocatable=Allocatable(cpus=self.limits.cpus, memory_mib=self.limits.memory_mib),
            spare=self.spare,
        )


def _id_of_mount(shared_dir: Path) -> str:
    """The first agent to come writes it, so two folders with one path can be told apart."""
    file = shared_dir / "checkpoints" / ".mount-id"
    try:
        make_passable(file.parent)
        with suppress(FileExistsError), file.open("x") as new:
            new.write(secrets.token_hex(8))
        for _ in range(_READS_OF_AN_ID):  # Another agent may be writing it just now.
            if mount_id := file.read_text().strip():
                return mount_id
            time.sleep(0.1)
        raise InputError(f"--shared-dir: {file} is empty; delete it")
    except OSError as error:
        raise InputError(f"--shared-dir: cannot use {file.parent}: {error.strerror}") from None


def interface_of(address: str | None) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.family == socket.AF_INET and found.address == address for found in addresses):
            return name
    return None
