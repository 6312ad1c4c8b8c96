"""A scripted provider for the world: its machines boot when the test says so."""

from contextlib import suppress

from gardu.spec.pool import PoolSpec
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.paging import PageRequest
from gardu_server.fleet import node_admin, pools
from gardu_server.fleet.pool_networks import Verdict
from gardu_server.identity.permissions import SYSTEM
from gardu_worker import providers
from gardu_worker.providers.base import StartFailed
from gardu_worker.service import reconcile
from tests.support.world import Node

BLOCKS = {
    "command": {"command": {"program": "x"}},
    "kubernetes": {"image": "pools/image"},
    "slurm": {},
    "manual": {"max_nodes": None},
}


class Cloud:
    def __init__(self, world, monkeypatch):
        self.world, self.orders, self.booted = world, {}, {}
        self.boots_at_once, self.is_queued = True, False
        self.errors = {}  # By step: what it raises.
        self.verdict = Verdict(None)
        self.pods, self.outbound = {}, {}  # By machine.
        self.creates, self.room, self.setups = 0, 100, {}
        monkeypatch.setattr(providers, "build", lambda setup, _: self._seeing(setup))

    def pool(self, provider="command", name="p", **keys):
        spec = {"name": name, "provider": provider, "gpu_type": "cpu", "gpus_per_node": 8}
        spec |= {"max_nodes": 2, "idle_timeout": 60, "server_url": "http://x"} | BLOCKS[provider]
        return self.world.write(pools.apply, SYSTEM, PoolSpec(**spec | keys))

    def run_for(self, seconds):
        for _ in range(seconds):
            reconcile(self.world.platform)
            self.world.settle()
            if self.boots_at_once:
                self.boot()
            self.world.run_for(1)

    def boot(self, **hello):
        for id_, order in self.orders.items():
            if id_ not in self.booted:
                runtime = pools.runtime_of(self.setups[order.pool])
                terms = {"gpus": order.gpus_per_node, "runtime": runtime} | hello
                self.booted[id_] = []
                with suppress(Unauthenticated):  # It has been given up meanwhile.
                    for name, token in zip(order.names, order.join_tokens, strict=True):
                        self.booted[id_].append(Node(self.world, name, token=token, **terms))
                self.world.nodes += self.booted[id_]

    def states(self):
        found = self.world.read(node_admin.list_nodes, SYSTEM, PageRequest(200)).items
        return {node.name: node.state for node in found}

    def create(self, order):
        self.creates += 1
        self._fail("create")
        if order.machine.id not in self.orders and len(self.orders) >= self.room:
            raise StartFailed("full", "no_capacity")
        self.orders.setdefault(order.machine.id, order)
        self._fail("created")

    def check(self, order):
        self._fail("check")
        return self.is_queued

    def destroy(self, machine):
        self._fail("destroy")
        self.orders.pop(machine.id, None)
        self.pods.pop(machine.id, None)
        for node in self.booted.pop(machine.id, ()):
            self.world.nodes.remove(node)

    def machines(self):
        return [order.machine for order in self.orders.values()]

    def check_network(self, check_id):
        self._fail("check_network")
        return self.verdict

    def set_outbound(self, policies):
        self.outbound |= policies

    def pod_times(self, machine):
        self._fail("pod_times")
        return self.pods.get(machine.id, [])

    def _seeing(self, setup):
        self.setups[setup.spec["name"]] = setup
        return self

    def _fail(self, step):
        if step in self.errors:
            raise self.errors[step]
