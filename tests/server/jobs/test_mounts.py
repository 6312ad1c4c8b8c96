"""A job that has saved on a shared mount stays with it."""

import pytest

from gardu_server.core.errors import Invalid
from gardu_server.storage.volumes import checkpoints
from tests.support.recovery import on_sqlite
from tests.support.world import Node


@pytest.fixture
def world(new_world):
    return new_world(nodes=0)


def join(world, name, mount_id, has_shared_dir=None):
    has_shared_dir = mount_id is not None if has_shared_dir is None else has_shared_dir
    world.nodes.append(Node(world, name, 1, has_shared_dir=has_shared_dir, mount_id=mount_id))
    return world.nodes[-1]


def lose(world, node):
    node.is_silent = True
    world.run_for(18, 3)


def nodes_of(customer, job_id):
    return [attempt.nodes for attempt in customer.job(job_id).attempts]


@pytest.mark.parametrize("is_reported", [True, False])
@on_sqlite
def test_it_waits_for_a_node_with_its_mount_and_says_why(world, is_reported):
    first, customer = join(world, "a", "lustre"), world.customer()
    job_id = customer.start()
    world.run_for(3)
    if is_reported:
        first.checkpoint(job_id)
    else:
        first.process_of(job_id).report.has_checkpoints = True
        first.sync()
    join(world, "b", None)
    join(world, "c", "nfs")
    lose(world, first)
    job = customer.job(job_id)
    assert (job.state, "the shared folder that holds" in job.reason.message) == ("queued", True)
    join(world, "d", "lustre")
    world.settle()
    assert nodes_of(customer, job_id) == [["a"], ["d"]]


def test_one_that_saved_nothing_goes_anywhere(world):
    first, customer = join(world, "a", "lustre"), world.customer()
    job_id = customer.start()
    join(world, "b", None)
    lose(world, first)
    assert nodes_of(customer, job_id) == [["a"], ["b"]]


def test_a_job_that_resumes_it_goes_to_the_mount(world):
    saver, customer = join(world, "z", "lustre"), world.customer()
    earlier = customer.start()
    world.run_for(2)
    saver.checkpoint(earlier)
    world.finish(earlier)
    join(world, "a", None)
    assert nodes_of(customer, customer.start(resume_from=earlier)) == [["z"]]


@pytest.mark.parametrize(
    ("second_mount", "is_uploaded"), [("lustre", False), ("nfs", True), (None, False)]
)
def test_a_gang_whose_shared_folders_differ_uploads_its_checkpoints(
    world, second_mount, is_uploaded
):
    """The last case is an older agent, which does not say which mount it has."""
    first = join(world, "a", "lustre")
    join(world, "b", second_mount, has_shared_dir=True)
    job_id = world.customer().start(nodes=2)
    assert first.process_of(job_id).assignment.stores_checkpoints == is_uploaded


@on_sqlite
def test_a_machine_that_boots_without_the_mount_never_starts_the_job(cloud):
    world, customer = cloud.world, cloud.world.customer()
    cloud.pool(max_nodes=2, min_nodes=1)
    cloud.run_for(1)
    [first] = world.nodes
    first.hello.mount_id = "lustre"
    first.connect()
    job_id = customer.start()
    cloud.run_for(2)
    first.checkpoint(job_id)
    cloud.boots_at_once = False
    first.fail(job_id, code="gpu_error", platform_fault=True)
    cloud.run_for(1)
    cloud.boot(has_shared_dir=False)
    cloud.run_for(1)
    second = customer.job(job_id).attempts[1]
    assert (second.started_at, "lacks the shared folder" in second.reason.message) == (None, True)


def test_a_job_that_waited_for_the_one_it_resumes_goes_to_its_region_and_mount(world):
    first, customer = Node(world, "a", 1, region="batam", mount_id="lustre"), world.customer()
    world.nodes.append(first)
    earlier = customer.start()
    with pytest.raises(Invalid, match="name it in `after` too"):
        customer.submit(resume_from=earlier)
    world.nodes += [
        Node(world, "0", 1, region="jakarta", mount_id="lustre"),
        Node(world, "1", 1, region="batam", mount_id="nfs"),
    ]
    later = customer.start(resume_from=earlier, after=earlier)
    assert (customer.reason(later), customer.job(later).region) == ("dependency", None)
    first.checkpoint(earlier)
    world.finish(earlier)
    assert (nodes_of(customer, later), customer.job(later).region) == ([["a"]], "batam")
    assert first.process_of(later).assignment.resume_from == earlier


@pytest.mark.parametrize(
    ("has_shared_dir", "spec", "cause"),
    [
        (False, {}, "saved no checkpoints"),
        (True, {"region": "jakarta"}, "are in batam and never leave it; the job is in jakarta"),
        (True, {"gpus_per_node": 2}, "no nodes there can hold 1 × 2 cpu"),
    ],
)
def test_it_fails_for_nothing_if_it_cannot_resume_after_all(world, has_shared_dir, spec, cause):
    world.nodes.append(Node(world, "a", 1, region="batam", has_shared_dir=has_shared_dir))
    customer = world.customer()
    earlier = customer.start()
    world.nodes.append(Node(world, "b", 2, region="jakarta"))
    later = customer.start(resume_from=earlier, after=earlier, **spec)
    last = customer.start(after=later)
    if has_shared_dir:
        world.nodes[0].checkpoint(earlier)
    world.finish(earlier)
    job = customer.job(later)
    assert (job.state, job.reason.code, job.attempts) == ("failed", "no_checkpoint", [])
    assert cause in job.reason.message
    assert customer.reason(last) == "dependency_failed"


def test_a_region_that_is_known_already_is_checked_at_submission(world):
    world.nodes += [Node(world, "a", 1, region="batam"), Node(world, "b", 1, region="jakarta")]
    customer = world.customer()
    earlier = customer.start(region="batam")
    with pytest.raises(Invalid, match="are in batam"):
        customer.submit(resume_from=earlier, after=earlier, region="jakarta")
    assert customer.job(customer.submit(resume_from=earlier, after=earlier)).region == "batam"


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_copy_of_the_checkpoints_that_broke_off_is_not_taken_for_complete(world, has_failed):
    node = join(world, "a", "lustre")
    job_id = world.customer().start()
    node.checkpoint(job_id)
    process = node.process_of(job_id)
    route = f"/v1/agent/attempts/{process.assignment.attempt_id}/volumes/checkpoints/changes"
    world.http(node.credential).post(route, json={"put": [{"path": "part"}]}).raise_for_status()
    process.report.has_uncopied_checkpoints = has_failed
    world.finish(job_id)
    assert world.read(checkpoints.are_being_copied, job_id) == has_failed
