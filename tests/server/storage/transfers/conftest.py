import os
import random
import socket
from contextlib import closing

import pytest

from gardu.files.chunks import CHUNK_BYTES
from gardu_server.fleet import outbound
from gardu_server.storage.transfers.runner import Runner
from tests.support.file_server import Certificate, FileServer
from tests.support.processes import eventually
from tests.support.recovery import column


class Rig:
    """A customer with the volume `data`, and a worker whose pauses take no time."""

    def __init__(self, world):
        self.world, self.pauses = world, []
        self.customer = self.new_customer()
        self.transfers = self.customer.client.transfers
        self.runner = self.new_runner()

    def new_customer(self):
        customer = self.world.customer()
        customer.volumes.create("data")
        return customer

    def new_runner(self, resolver=None):
        def only_own_names(host):
            if host != "files.test":
                raise socket.gaierror(socket.EAI_NONAME, "unknown")
            return ["127.0.0.1"]

        return Runner(
            self.world.platform,
            outbound.settings_of,
            list,
            resolver or only_own_names,
            lambda _, seconds: self.pauses.append(seconds),
        )

    def finish(self, transfer, runner=None):
        runner = runner or self.runner
        runner.step()
        runner.join(120)
        return self.transfers.get(transfer.id)

    def imported(self, source, path="/", **options):
        return self.finish(self.transfers.start_import("data", path, source, **options))

    def stalled(self, site, source, path="/"):
        """An import whose source stalls once its first chunk has been stored."""
        site.stall_at = CHUNK_BYTES + 1000
        stored = len(column(self.world, "fetched_chunks.number"))
        transfer = self.transfers.start_import("data", path, source)
        self.runner.step()
        eventually(lambda: len(column(self.world, "fetched_chunks.number")) > stored)
        return transfer

    def contents(self):
        return self.customer.contents("data")

    def set_limits(self, **limits):
        route = f"/v1/admin/orgs/{self.customer.org_id}/network"
        self.world.admin.put(route, json=limits).raise_for_status()


@pytest.fixture(scope="session")
def large():
    """Two chunks and a little."""
    return random.Random(1).randbytes(2 * CHUNK_BYTES + 5)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def site(certificate, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.file))
    with closing(FileServer(certificate)) as server:
        yield server


@pytest.fixture
def other_site(certificate):
    with closing(FileServer(certificate)) as server:
        yield server


@pytest.fixture
def new_rig(new_world):
    return lambda *allowed, **settings: Rig(
        new_world(allowed_destinations=list(allowed), **{"nodes": 0} | settings)
    )


@pytest.fixture
def rig(new_rig, site):
    return new_rig(site.address)
