"""Jobs and replicas that read one folder of a volume, or other jobs' outputs and checkpoints."""

from datetime import timedelta

import pytest

from gardu import ApiError
from gardu_server.core.errors import Invalid
from gardu_server.jobs import service as jobs
from gardu_server.jobs.launching import launch
from gardu_worker.service import clean_up
from tests.server.storage.test_allowances import refusal, write_output
from tests.server.storage.test_stored_checkpoints import AgentClient
from tests.support.dashboard import give_address, operators_link, signed_in
from tests.support.recovery import on_sqlite
from tests.support.world import Node

TRAINERS = "config.json", "model.safetensors", "trainer_state.json"


@pytest.fixture
def world(new_world):
    return new_world(has_shared_dir=False, checkpoints_kept_seconds=60)


@pytest.fixture
def customer(world):
    return world.customer()


def assignment(world, job_id):
    return next(filter(None, (node.process_of(job_id) for node in world.nodes))).assignment


def start_and_save(customer, paths):
    job_id = customer.start(command="polite")
    agent = AgentClient(customer.world, job_id, 0)
    for path in paths:
        assert agent.write(path) == 200
    agent.report_round(1, is_saved=True)
    return job_id


def deploy(customer, model, **more):
    return customer.client.endpoints.create({"name": "e", "model": model, "min_replicas": 0} | more)


@on_sqlite
def test_only_the_named_folder_is_given_and_counts_towards_the_time_to_start(
    world, customer, monkeypatch
):
    customer.volumes.create("data")
    customer.put("data", "Train/a", bytes(30))
    customer.put("data", "Train2/b", bytes(1000))
    monkeypatch.setattr(launch, "_SLOWEST_STAGING_BYTES_PER_SECOND", 1)
    for node in world.nodes:
        node.is_silent = True
    job_id = customer.start(volumes="DATA/Train/:RO")
    waits = world.read(jobs.find, customer.caller, job_id).deadline_at - world.now
    assert waits.total_seconds() == world.platform.settings.start_timeout_seconds + 30
    assert customer.job(job_id).volumes == ["data/Train:ro"]
    for node in world.nodes:
        node.is_silent = False
    world.settle()
    [volume] = assignment(world, job_id).volumes
    assert (volume.name, volume.path, volume.is_writable) == ("data", "Train", False)


def test_a_folder_must_exist_unless_it_may_yet_be_written(customer):
    customer.volumes.create("data")
    customer.put("data", "train/a.jsonl", b"x")
    with pytest.raises(Invalid, match="there is no 'test' in the volume data"):
        customer.submit(volumes=["data/test:ro"])
    with pytest.raises(Invalid, match="is a file or a link"):
        customer.submit(volumes=["data/train/a.jsonl"])
    customer.submit(volumes=["data/test:ro"], after=customer.submit(volumes=["data/test"]))
    recipe = {"name": "batch-infer", "model": "debug", "data": "data:/train/a.jsonl"}
    customer.submit(command=None, recipe=recipe, volumes=["data/train:ro"])
    with pytest.raises(Invalid, match="is outside data/tra,"):
        customer.submit(command=None, recipe=recipe, volumes=["data/tra"])


@on_sqlite
def test_a_job_waits_for_the_outputs_that_it_reads_and_gets_no_others(world, customer):
    read, unread = customer.start(), customer.start()
    later = customer.start(outputs_from=f"{read}/model", after=unread)
    for job_id in read, unread:
        write_output(world, job_id, "model/weights", b"w")
    world.finish(unread)
    assert customer.reason(later) == "dependency"
    world.finish(read)
    given = assignment(world, later)
    assert given.job_folders == [(read, "outputs", "model")]
    [node] = [node for node in world.nodes if node.process_of(later)]
    http, route = world.http(node.credential), f"/v1/agent/attempts/{given.attempt_id}/volumes"
    assert "0/output/model/weights" in http.get(f"{route}/{read}.outputs/manifest").text
    refused = [
        http.get(f"{route}/{unread}.outputs/manifest"),
        http.get(f"{route}/{read}.checkpoints/manifest"),
        http.post(f"{route}/{read}.outputs/changes", json={"remove": ["0/output/model"]}),
    ]
    assert [answer.status_code for answer in refused] == [404] * 3

    storage = customer.client.storage
    assert refusal(storage.delete_outputs, read) == "in_use"
    storage.delete_outputs(unread)
    world.finish(later)
    storage.delete_outputs(read)
    with pytest.raises(Invalid, match="have been deleted"):
        customer.submit(outputs_from=read)


def test_outputs_that_were_never_written_fail_their_reader_for_nothing(world, customer):
    earlier = customer.start()
    later = customer.start(outputs_from=f"{earlier}/model")
    with pytest.raises(Invalid, match="not one of your jobs"):
        world.customer().submit(outputs_from=earlier)
    write_output(world, earlier, "model.txt", b"w")
    world.finish(earlier)
    job = customer.job(later)
    assert (job.state, job.reason.code, job.attempts) == ("failed", "no_inputs", [])
    assert f"no outputs at {earlier}/model" in job.reason.message


def test_outputs_stay_in_the_region_that_their_job_named(world, customer):
    world.nodes.append(Node(world, "far", 1, region="batam"))
    earlier = customer.start(region="batam")
    assert customer.job(customer.submit(outputs_from=earlier)).region == "batam"
    with pytest.raises(Invalid, match="are in batam and never leave it"):
        customer.submit(outputs_from=earlier, region=world.platform.settings.region)


def test_the_latest_whole_checkpoint_is_deployed_and_kept_for_as_long(world, customer):
    whole = [f"checkpoint-{step}/{name}" for step in (90, 100) for name in TRAINERS]
    job_id = start_and_save(customer, [*whole, *(f"checkpoint-110/{n}" for n in TRAINERS[:2])])
    with pytest.raises(ApiError, match="has not ended, and may yet delete"):
        deploy(customer, f"{job_id}.checkpoints")
    customer.cancel(job_id)
    world.settle()
    assert deploy(customer, f"{job_id}.checkpoints").model == f"{job_id}.checkpoints/checkpoint-100"
    named = deploy(customer, f"{job_id}.checkpoints:/checkpoint-90", name="older")
    assert named.model == f"{job_id}.checkpoints/checkpoint-90"
    with pytest.raises(ApiError, match="not one of your jobs"):
        deploy(world.customer(), f"{job_id}.checkpoints")

    def files_after_the_term():
        for _ in range(2):
            world.now += timedelta(seconds=61)
            clean_up(world.platform)
        return list(customer.volumes.files(f"{job_id}.checkpoints"))

    assert refusal(customer.client.storage.delete_checkpoints, job_id) == "in_use"
    assert len(files_after_the_term()) == 8
    for name in "e", "older":
        customer.client.endpoints.delete(name)
    assert files_after_the_term() == []


@pytest.mark.parametrize(
    ("paths", "advice"),
    [
        ([], "saved no checkpoints"),
        (["step-1/__0_0.distcp", "step-1/config.json"], "run a job with 'resume_from: job_"),
        (["a/adapter_config.json", "a/adapter_model.safetensors"], "checkpoints/a is a LoRA"),
    ],
)
@pytest.mark.every_case_on_postgresql
def test_a_checkpoint_that_is_no_model_says_what_to_do(world, customer, paths, advice):
    job_id = start_and_save(customer, paths)
    world.finish(job_id)
    with pytest.raises(ApiError, match=advice):
        deploy(customer, f"{job_id}.checkpoints")


def test_checkpoints_that_are_only_on_a_mount_so_far_are_not_taken_for_none(new_world):
    world = new_world()
    customer = world.customer()
    job_id = customer.start()
    world.nodes[0].checkpoint(job_id)
    world.finish(job_id)
    with pytest.raises(ApiError, match="yet to copy the rest"):
        deploy(customer, f"{job_id}.checkpoints")


@on_sqlite
def test_a_running_jobs_page_lists_its_outputs_and_checkpoints(world, customer):
    browser = signed_in(give_address(world), operators_link(world, customer))
    job_id = start_and_save(customer, ["step 1/<b>&.pt"])
    write_output(world, job_id, "so-far.txt", b"w")
    page = browser.get(f"/jobs/{job_id}")
    for text in "Outputs so far", "so-far.txt", "step 1/<b>&.pt", f"{job_id} --checkpoints":
        assert text in page.text
    link = f"/ui/v1/volumes/{job_id}.checkpoints/content?path=step%201%2F%3Cb%3E%26.pt"
    assert link in page.links
    assert browser.http.get(link).content == b"x"
