"""Who gets into a job, with a scripted agent. Real ones are in tests/end_to_end/test_access.py."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import InvalidStatus

from gardu.protocol.access import PEERS, REPLICA, SSH, port_target
from gardu.protocol.streams import Refused
from gardu_server.access import visit
from tests.support.links import ScriptedLink
from tests.support.processes import eventually


@pytest.fixture
def world(new_world):
    return new_world(node_dead_seconds=86400)


async def echo(stream):
    if stream.target == port_target(9):
        raise Refused("nothing listens")
    stream.accept(f"this is {stream.target}")
    while data := await stream.read():
        if stream.target != PEERS:
            await stream.write(data)


def link_agent(world, job_id):
    node = next(node for node in world.nodes if node.process_of(job_id))
    attempt_id = node.process_of(job_id).assignment.attempt_id
    return ScriptedLink(world, f"agent/attempts/{attempt_id}", node.credential, echo)


class Visitor(ScriptedLink):
    def __init__(self, world, key, job_id, node=0):
        super().__init__(world, f"jobs/{job_id}", key, query=f"?node={node}")

    def open(self, target=SSH):
        async def greet():
            stream = self.link.open(target)
            detail = await stream.accepted()
            await stream.write(b"halo")
            return detail, await stream.read()

        return self.call(greet())


def refusal(*arguments):
    with pytest.raises(InvalidStatus) as refused:
        Visitor(*arguments)
    return refused.value.response.status_code, json.loads(refused.value.response.body)["code"]


def colleague(customer, role):
    member = customer.client.add_member(f"a {role}", role)
    return member, customer.client.create_key("k", member_id=member.id)


def test_only_its_starter_and_owners_get_in_and_each_entry_is_recorded(world):
    owner = world.customer()
    starter, key = colleague(owner, "member")
    job_id = world.http(key.api_key).post("/v1/jobs", json={"command": "x"}).json()["id"]
    world.settle()
    link_agent(world, job_id)
    others = [colleague(owner, role)[1].api_key for role in ("member", "viewer", "billing")]
    others += [world.admin_key, world.customer().key, "wrong"]
    assert [refusal(world, key, job_id)[0] for key in others] == [403, 403, 403, 403, 404, 401]

    visitor = Visitor(world, key.api_key, job_id)
    assert visitor.open() == ("this is /ssh", b"halo")
    for _ in range(2):
        visitor.open(port_target(6006))
    causes = {port_target(9): "nothing listens", PEERS: "no such", REPLICA: "no such"}
    for target, cause in causes.items():
        with pytest.raises(Refused, match=cause):
            visitor.open(target)
    Visitor(world, owner.key, job_id).open()
    log = owner.http.get("/v1/audit-log").json()["items"]
    entries = [entry for entry in reversed(log) if entry["action"] == "job.entered"]
    assert [(e["subject"], e["actor"] == key.id, e["details"]["through"]) for e in entries] == [
        (job_id, True, "ssh"),
        (job_id, True, "port 6006"),
        (job_id, False, "ssh"),
    ]
    assert entries[0]["details"]["member_id"] == starter.id


def test_it_must_be_running_and_its_agent_is_asked_only_then(world, monkeypatch):
    customer = world.customer()
    job_id = customer.submit()
    assert refusal(world, customer.key, job_id) == (409, "not_running")
    world.settle()
    [process] = [node.process_of(job_id) for node in world.nodes if node.process_of(job_id)]
    assert refusal(world, customer.key, job_id, 1) == (422, "invalid")
    assert not process.assignment.needs_links
    with monkeypatch.context() as patch:
        patch.setattr(visit, "_LINK_SECONDS", 0)
        assert refusal(world, customer.key, job_id) == (503, "unavailable")
    world.run_for(1)
    assert process.assignment.needs_links
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(Visitor, world, customer.key, job_id)
        link_agent(world, job_id)
        assert waiting.result().open()[1] == b"halo"
    world.finish(job_id)
    assert refusal(world, customer.key, job_id) == (409, "job_ended")


@pytest.mark.parametrize("loss", ["key", "member", "role"])
def test_whoever_loses_the_right_loses_their_sessions(world, monkeypatch, loss):
    monkeypatch.setattr(visit, "_RECHECK_SECONDS", 0.1)
    customer = world.customer()
    link_agent(world, job_id := customer.start())
    member, key = colleague(customer, "owner")
    leaving, staying = (Visitor(world, one, job_id) for one in (key.api_key, customer.key))
    leaving.open()
    if loss == "key":
        customer.client.revoke_key(key.id)
    elif loss == "member":
        customer.client.remove_member(member.id)
    else:
        customer.client.set_role(member.id, "member")
    eventually(leaving.link.closed.is_set, "the end of the session")
    assert staying.open()[1] == b"halo"


def test_a_node_takes_only_so_many_connections(world, monkeypatch):
    monkeypatch.setattr(visit, "MOST_STREAMS", 2)
    customer = world.customer()
    link_agent(world, job_id := customer.start())
    first, second = (Visitor(world, customer.key, job_id) for _ in range(2))
    first.open(), second.open()
    with pytest.raises(Refused, match="2 connections to this node are open already"):
        second.open()
    first.close()
    eventually(lambda: visit._open["streams", customer.org_id] == 1)
    second.open()
    monkeypatch.setattr(visit, "_MOST_ORG_VISITS", 1)
    assert refusal(world, customer.key, job_id) == (409, "conflict")


def test_whoever_waits_for_the_agent_is_told_when_the_job_ends(world):
    customer = world.customer()
    job_id = customer.start()
    [process] = [node.process_of(job_id) for node in world.nodes if node.process_of(job_id)]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(refusal, world, customer.key, job_id)
        eventually(lambda: world.settle() or process.assignment.needs_links)
        world.finish(job_id)
        assert waiting.result() in [(409, code) for code in ("job_ended", "node_ended")]
