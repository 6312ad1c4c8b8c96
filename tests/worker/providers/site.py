"""A running platform with one provider behind it."""

import sqlite3
from contextlib import closing

from gardu.spec.pool import PoolSpec
from gardu_server.core.settings import Settings
from gardu_server.fleet.allocations import JobInfo
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_worker import providers
from tests.support.processes import eventually
from tests.support.stacks import Embedded


class Site(Embedded):
    def __init__(self, folder, rig):
        super().__init__(folder, nodes=0, max_restarts=0, sweep_seconds=3, **rig.server_env)
        self.rig = rig

    def provider(self, spec):
        spec = PoolSpec(**{"server_url": self.url} | spec)
        stored = spec.model_dump(exclude={"credentials"}, exclude_none=True)
        setup = ProviderConfig(spec.provider, stored, spec.credentials or {})
        return providers.build(setup, Settings(**self.rig.server_env))

    def machine_ids(self):
        return sorted(machine.id for machine in self.provider(self.rig.pool()).machines())

    def order(self, machine_id, number):
        hosts = self.rig.pool().get("ssh", {}).get("hosts")
        machine = Machine(machine_id, hosts[number] if hosts else {"name": f"n-{number}"})
        tenant = JobInfo("job_0", "org_0", 1, None, False, None)
        return ProviderRequest("create", "p", machine, ["n-0"], 1, 0, tenant, ["join_none"])

    def query(self, statement):
        with closing(sqlite3.connect(self.data_dir / "gardu.db", timeout=60)) as database, database:
            return database.execute(statement).fetchall()

    def await_empty(self):
        eventually(lambda: not self.query("SELECT id FROM allocations"), "the end of its machines")
        eventually(lambda: not self.machine_ids(), "an empty provider")
        assert set(self.node_states().values()) <= {"standby"}
        assert not self.query("SELECT 1 FROM join_tokens UNION SELECT 1 FROM claims")

    def clear(self):
        if list(self.admin.pools()):
            self.admin.delete_pool("p")
            eventually(lambda: not list(self.admin.pools()), "the pool's end")
