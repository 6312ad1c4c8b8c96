import pytest
from sqlalchemy import text

from gardu import JobSpec
from gardu.protocol.agent import Service
from gardu.spec.recipes.serve import Serve
from gardu_server.core.errors import Conflict
from gardu_server.jobs import replicas, service, workloads
from gardu_server.jobs.models import Job

SERVICE = Service(endpoint="e", has_port=True, port=None, health_path="/", startup_seconds=5)
SHAPE = {"layers": 2, "hidden": 64, "heads": 4, "kv_heads": 4, "ffn": 128, "vocab": 256}


@pytest.mark.parametrize(
    "given",
    [
        {"command": ["a", "b"], "env": {"A": "1"}, "volumes": "data:ro"},
        {"kind": "notebook"},
        {"recipe": {"name": "pretrain", "model": SHAPE, "layout": {"dp": 1}}},
        {"recipe": {"name": "finetune", "model": "debug", "data": "rows.jsonl"}},
    ],
    ids=["command", "notebook", "pretrain", "finetune"],
)
def test_a_stored_spec_loads_as_the_spec_that_was_submitted(given):
    spec = JobSpec(**given)
    loaded = workloads.load(spec.model_dump(mode="json", exclude={"sweep"}), None)
    assert dict(loaded.spec) == dict(spec)
    assert loaded.program() == workloads.of(spec).program()


@pytest.mark.parametrize("runs", ["command", "recipe"])
def test_a_replica_serves_delivers_no_outputs_and_cannot_be_run_again(world, runs):
    options = {"name": "serve", "model": "debug", "adapters": {}, "engine_args": []}
    recipe = dict.fromkeys(Serve.model_fields) | options
    stored = {"command": "x"} if runs == "command" else {"recipe": recipe}
    workload = workloads.load(stored, SERVICE.model_dump())
    program = workload.program()
    assert (program.service, program.outputs) == (SERVICE, [])
    assert (program.recipe is not None) == (runs == "recipe")
    # Its endpoint's revision is a hash of the dump, which must not gain a key.
    assert isinstance(workload.spec, replicas.ReplicaSpec)
    assert workload.spec.model_dump().keys() == JobSpec.model_fields.keys()

    customer = world.customer()
    job_id = customer.submit()
    with world.platform.write() as tx:
        job = tx.get_one(Job, job_id)
        job.stored_spec, job.service = stored, SERVICE.model_dump()
    with pytest.raises(Conflict, match="replica"):
        world.read(service.spec_of, customer.caller, job_id)


def test_an_old_spec_that_lacks_a_key_and_breaks_a_rule_still_shows_and_runs(world):
    customer = world.customer()
    job_id = customer.submit()
    with world.platform.write() as tx:
        job = tx.get_one(Job, job_id)
        old = job.stored_spec | {"env": {"GARDU_RESUME_DIR": "mine"}}
        del old["outputs"]
        job.stored_spec = old
    world.settle()
    assignment = world.nodes[0].process_of(job_id).assignment
    assert (assignment.env, assignment.outputs) == ({"GARDU_RESUME_DIR": "mine"}, None)
    world.finish(job_id)
    assert customer.job(job_id).state == "succeeded"


def test_reasons_follow_the_requests_language_and_old_english_ones_still_show(world):
    customer = world.customer()
    customer.start(nodes=2, gpus_per_node=8)
    path = f"/v1/jobs/{customer.start()}"

    def in_indonesian(path):
        return customer.http.get(path, headers={"Accept-Language": "id"}).json()

    waiting = {"code": "no_capacity", "message": "Menunggu 1 × 1 cpu tersedia."}
    assert in_indonesian(path)["reason"] == waiting
    assert in_indonesian(f"{path}/events")["items"][-1]["reason"] == waiting
    assert customer.http.get(path).json()["reason"]["message"].startswith("Waiting for 1 × 1")
    world.write(lambda tx: tx.execute(text("UPDATE jobs SET reason_message = 'Waiting {so}.'")))
    assert in_indonesian(path)["reason"]["message"] == "Waiting {so}."
