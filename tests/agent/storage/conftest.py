import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from gardu.client.transport import Transport
from gardu_agent.attempts import mirrors, staging
from gardu_agent.context import AttemptContext
from gardu_agent.storage import file_tree
from gardu_agent.storage.cache import Cache
from gardu_agent.storage.mirror import pull
from gardu_agent.storage.mirror.flush import Flush
from gardu_agent.storage.mirror.push import Pusher
from gardu_agent.storage.shared_mount import SharedMount
from tests.support.world import Node


class Job:
    """An attempt with one volume and no process. The test plays its command."""

    def __init__(self, machine, customer, name):
        self.id = customer.start(volumes=[name])
        assignment = machine.world.nodes[0].process_of(self.id).assignment
        self.context = AttemptContext(machine.node, assignment, lambda: None)
        self.context.workspace.create()
        [self.volume] = assignment.volumes

    def stage(self):
        staging.stage_volume(self.context, self.volume)
        self.folder = self.context.mounts[f"volumes/{self.volume.name}"].source
        return self

    def mirror(self):
        return closing(mirrors.of_volume(self.context, self.volume, threading.Event()))

    def differences(self):
        with self.mirror() as mirror:
            return sorted(path for paths in mirror.differences() for path in paths)

    def push(self, **options):
        with self.mirror() as mirror:
            Flush(mirror, Pusher(mirror, **options)).run()
        return mirror

    def pull(self):
        with self.mirror() as mirror:
            pull.catch_up(mirror)

    def sync(self):
        self.push()
        self.pull()

    def held(self):
        """Each plain file's content."""
        return {
            path: (self.folder / path).read_bytes() for path in file_tree.plain_files(self.folder)
        }

    def remove(self):
        self.context.workspace.remove()


class Machine:
    def __init__(self, world, folder, *, cache_bytes=10**9, has_mount=False):
        self.world, self.folder, self.jobs = world, folder, []
        world.nodes = [Node(world, "n0", 8, has_shared_dir=has_mount, mount_id="lustre")]
        self.cache = Cache(folder / "cache", cache_bytes)
        server = world.keep(closing(Transport(world.url, world.nodes[0].credential, 60)))
        self.mount = SharedMount(folder / "shared", server, None) if has_mount else None
        if has_mount:
            os.makedirs(folder / "shared/checkpoints/.mount-id")
        self.node = SimpleNamespace(
            data_dir=folder,
            cache=self.cache,
            server=server,
            mount=self.mount,
            runtime=SimpleNamespace(is_single_use=False, job_user=None, has_own_files=False),
            container_name=str,
        )

    def customer(self, **volumes):
        customer = self.world.customer()
        for name, files in volumes.items():
            customer.volumes.create(name)
            for path, content in files.items():
                customer.put(name, path, content).raise_for_status()
        return customer

    def attach(self, customer, name="data"):
        self.jobs.append(Job(self, customer, name))
        return self.jobs[-1]

    def stage(self, customer, name="data"):
        return self.attach(customer, name).stage()


@pytest.fixture
def new_machine(new_world, tmp_path):
    made = []

    def make(cache_bytes=10**9, has_mount=False, **settings):
        world = new_world(nodes=0, **settings)
        made.append(Machine(world, tmp_path, cache_bytes=cache_bytes, has_mount=has_mount))
        return made[-1]

    yield make
    for machine in made:
        for job in machine.jobs:
            job.remove()
