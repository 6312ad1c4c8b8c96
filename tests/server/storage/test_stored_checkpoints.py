"""The server's side of checkpoints on nodes that share no mount."""

import hashlib
from datetime import timedelta

import pytest

from gardu import ApiError
from gardu_worker.service import clean_up
from tests.support.recovery import on_sqlite
from tests.support.world import PRICE_IDR, Node


@pytest.fixture
def world(new_world):
    made = new_world(nodes=0, max_checkpoint_bytes=100)
    made.nodes = [Node(made, f"n{number}", 1, has_shared_dir=False) for number in range(3)]
    return made


class AgentClient:
    def __init__(self, world, job_id, rank):
        running = [node for node in world.nodes if node.process_of(job_id) and not node.is_silent]
        [self.node] = [n for n in running if n.process_of(job_id).assignment.node_rank == rank]
        self._http = world.http(self.node.credential)
        self._route = f"/v1/agent/attempts/{self.node.process_of(job_id).assignment.attempt_id}"

    def write(self, path, content=b"x"):
        sha256, route = hashlib.sha256(content).hexdigest(), f"{self._route}/volumes/checkpoints"
        body = {"put": [{"path": path, "size_bytes": len(content), "chunks": [sha256]}]}
        self._http.post(f"{route}/changes", json=body)
        self._http.put(f"{route}/chunks/{sha256}", content=content)
        return self._http.post(f"{route}/changes", json=body).status_code

    def report_round(self, number, **more):
        self._http.put(f"{self._route}/round", json={"number": number, **more}).raise_for_status()

    def paths(self, which="checkpoints"):
        found = self._http.get(f"{self._route}/volumes/{which}/files").json()["files"]
        return sorted(file["path"] for file in found)


def gang(world, job_id):
    return AgentClient(world, job_id, 0), AgentClient(world, job_id, 1)


def save(agents, number, snapshot_ms=None):
    agents[0].report_round(number, snapshot_ms=snapshot_ms)
    for rank, agent in enumerate(agents):
        assert agent.write(f"{number}/{rank}") == 200
        agent.report_round(number, is_saved=True)


@on_sqlite
def test_only_a_round_that_every_node_saved_is_resumed_and_paid_for(world):
    customer = world.customer()
    job_id = customer.start(nodes=2)
    first, second = gang(world, job_id)
    world.run_for(100, 10)
    save([first, second], 1, snapshot_ms=100_000)
    world.run_for(80, 10)
    first.node.checkpoint(job_id)
    save([first], 2, snapshot_ms=180_000)
    second.node.is_silent = True
    world.run_for(30)
    lost, _ = customer.job(job_id).attempts
    assert lost.cost_idr - lost.refunded_idr == pytest.approx(2 * 100 * PRICE_IDR / 3600, abs=1)
    assert first.write("late") == 404
    agents = gang(world, job_id)
    assert [agent.paths() for agent in agents] == [["1/0", "1/1"]] * 2
    assert customer.volumes.usage().stored_bytes == 0
    assert agents[0].write("large", bytes(101)) == 413
    world.assert_sound()


@on_sqlite
def test_they_are_kept_for_ever_by_default(world):
    customer = world.customer()
    earlier = customer.start(nodes=2)
    save(gang(world, earlier), 1)
    world.finish(earlier)
    for _ in range(2):
        world.now += timedelta(days=30)
        clean_up(world.platform)
    later = customer.start(resume_from=earlier)
    assert AgentClient(world, later, 0).paths("resumed") == ["1/0", "1/1"]


@on_sqlite
def test_a_later_job_resumes_them_until_the_operators_term_ends(world):
    term = {"checkpoints_kept_seconds": 7 * 86400}
    world.platform.settings = world.platform.settings.model_copy(update=term)
    customer = world.customer()
    earlier = customer.start(nodes=2)
    save(gang(world, earlier), 1)
    with pytest.raises(ApiError, match="has not ended"):
        customer.submit(resume_from=earlier)
    world.finish(earlier)
    later = customer.start(resume_from=earlier)
    world.now += timedelta(days=8)
    clean_up(world.platform)
    assert AgentClient(world, later, 0).paths("resumed") == ["1/0", "1/1"]
    world.finish(later)
    for _ in range(2):
        world.now += timedelta(days=7)
        clean_up(world.platform)
    with pytest.raises(ApiError, match="expired"):
        customer.submit(resume_from=earlier)
    assert list(world.platform.settings.data_dir.glob("blobs/*/chunks/*/*")) == []
