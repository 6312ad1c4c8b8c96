"""Real jobs and replicas that read what earlier jobs have left."""

from tests.support.endpoints import await_replicas, echo_spec
from tests.support.jobs import await_log, log_of, run
from tests.support.processes import eventually, gardu


def test_a_later_job_reads_outputs_as_a_download_has_them_and_one_folder_of_a_volume(
    embedded, tmp_path
):
    client = embedded.customer()
    client.volumes.create("data")
    writes = (
        "mkdir -p out $GARDU_VOLUME_DATA/{train,test}; echo $NODE_RANK >out/rank;"
        "touch $GARDU_VOLUME_DATA/{train,test}/part$NODE_RANK;"
        "cd $GARDU_OUTPUT_DIR; mkdir run-1; echo weights >run-1/w; ln -s run-1 best"
    )
    first = client.submit({"command": ["bash", "-c", writes], "nodes": 2, "volumes": ["data"]})
    lists = (
        "cd $GARDU_OUTPUTS_FROM; find . ! -type d -printf 'got %P\\n'; cd $GARDU_VOLUME_DATA; ls *"
    )
    job, log = run(client, lists, outputs_from=[first.id], volumes=["data/train:ro"])
    assert job.state == "succeeded", log
    downloaded = {str(file.relative_to(tmp_path)) for file in client.download(first.id, tmp_path)}
    assert {"best", "run-1/w", "node-1/out/rank"} <= downloaded
    assert {line[4:] for line in log.splitlines() if line.startswith("got ")} == downloaded
    assert log.endswith("part0\npart1\n")
    assert "test" not in log.split()

    reads = f"cat $GARDU_OUTPUTS_FROM/w; ls $GARDU_OUTPUTS_FROM_ROOT/{first.id}"
    _, log = run(client, reads, outputs_from=[f"{first.id}/best"])
    assert log.endswith("weights\nbest\nrun-1\n")
    job, _ = run(client, "true", outputs_from=[f"{first.id}/run-1/absent"])
    assert (job.reason.code, job.cost_idr) == ("no_inputs", 0)


def test_a_cancelled_jobs_checkpoint_is_downloaded_and_served(embedded, tmp_path):
    client = embedded.customer()
    saves = (
        "cd $GARDU_CHECKPOINT_DIR; mkdir checkpoint-5; cd checkpoint-5; echo tuned >config.json;"
        "echo w >model.safetensors; echo o >optimizer.pt; echo saved; sleep 600"
    )
    job = client.submit({"command": saves, "grace_period": 0})
    await_log(client, job, "saved")
    client.cancel(job.id)
    assert client.wait(job.id).state == "cancelled", log_of(client, job)
    login = {"GARDU_URL": embedded.url, "GARDU_API_KEY": client.key}
    done = gardu("download", job.id, "--checkpoints", cwd=tmp_path, **login)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / job.id / "checkpoint-5/config.json").read_text() == "tuned\n"

    command = "cat $GARDU_MODEL_DIR/config.json; echo $(ls $GARDU_MODEL_DIR); exec python engine.py"
    client.endpoints.create(echo_spec(client, command=command, model=f"{job.id}.checkpoints"))
    replica_id = await_replicas(client, "echo", 1).newest_job_id
    await_log(client, client.job(replica_id), "tuned\nconfig.json model.safetensors\n")
    client.endpoints.delete("echo")
    eventually(lambda: client.wallet().held_idr == 0, "the end of the bill")
