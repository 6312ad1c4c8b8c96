import pytest

from gardu.errors import ApiError
from tests.server.jobs.test_delivering import end_command, finish_delivery
from tests.support.recovery import on_sqlite

DEV = {"kind": "dev", "name": "lab", "volumes": ["home"]}


def test_a_member_lists_the_latest_start_of_each_own_machine_that_has_its_home(world):
    customer = world.customer()
    client = customer.client
    colleague = client.create_key("k", member_id=client.add_member("colleague", "member").id)
    for name in ("home", "gone"):
        client.volumes.create(name)
    for spec in (DEV, DEV | {"name": "old", "volumes": ["gone", "home"]}):
        client.cancel(client.submit(spec).id)
    client.volumes.delete("gone")
    latest = client.submit(DEV | {"gpus_per_node": 2})
    client.submit({"name": "lab", "command": "x"})
    theirs = world.http(colleague.api_key)
    their_id = theirs.post("/v1/jobs", json=DEV).json()["id"]

    [machine] = client.dev_machines()
    assert (machine.name, machine.volume, machine.job.id) == ("lab", "home", latest.id)
    again = client.submit(machine.spec)
    assert (again.kind, again.gpus_per_node, again.idle_timeout) == ("dev", 2, 1800)
    assert [one["job"]["id"] for one in theirs.get("/v1/dev-machines").json()["items"]] == [
        their_id
    ]


@on_sqlite
def test_a_machine_is_not_hung_even_after_a_run_in_it_has_reported_steps(world):
    customer = world.customer()
    customer.volumes.create("home")
    job_id = customer.start(command=None, hang_timeout=10, **DEV)
    [node] = [node for node in world.nodes if node.process_of(job_id)]
    node.step(job_id)
    world.run_for(30, 5)
    assert customer.job(job_id).state == "running"


@on_sqlite
def test_a_stop_gives_its_home_all_the_time_that_it_needs_to_be_saved(new_world):
    world = new_world(nodes=1, collect_timeout_seconds=30, max_grace_seconds=0)
    customer = world.customer()
    customer.volumes.create("home")
    job_id = customer.start(command=None, **DEV)
    world.run_for(65, 5)
    report = end_command(world.nodes[0], job_id, files=9)
    process = world.nodes[0].process_of(job_id)  # A stop would end a scripted one's delivery.
    process.follow = lambda assignment, *_: setattr(process, "assignment", assignment)
    customer.cancel(job_id)
    for _ in range(3):
        report.delivery.done_files += 1
        world.run_for(25, 5)
    assert customer.job(job_id).state == "stopping"
    finish_delivery(world, report)
    assert list(customer.client.undelivered(job_id)) == []


@on_sqlite
def test_a_machine_needs_a_home_and_takes_no_command(world):
    client = world.customer().client
    for wrong, words in [
        ({"volumes": []}, "the dev machine's home"),
        ({"volumes": ["home:ro"]}, "the dev machine's home"),
        ({"volumes": ["home/part"]}, "the dev machine's home"),
        ({"command": "x"}, "does not apply to a dev machine"),
        ({"keep_on_failure": 5}, "does not apply to a dev machine"),
        ({"name": "my *"}, "lower-case letters"),
        ({"nodes": 2}, "must be 1 for a dev machine"),
    ]:
        with pytest.raises(ApiError, match=words):
            client.submit(DEV | wrong)
