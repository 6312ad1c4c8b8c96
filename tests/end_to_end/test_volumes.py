"""Volumes from the command line and inside jobs, and the whole platform on an object store."""

import json
from contextlib import closing

import psycopg
import pytest

from gardu import Client
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import eventually, free_port, gardu
from tests.support.servers import Seaweed
from tests.support.stacks import Separate


def test_the_commands_as_a_customer_types_them(embedded, tmp_path):
    client = embedded.customer()

    def volume(*arguments, status=0):
        env = {"GARDU_URL": embedded.url, "GARDU_API_KEY": client.key}
        done = gardu("volume", *arguments, cwd=tmp_path, **env)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def paths():
        return [file.path for file in client.volumes.files("my-data")]

    (tmp_path / "set").mkdir()
    for name in "a.txt", "set/b.txt":
        (tmp_path / name).write_text(f"{name}\n")
    volume("create", "My-Data")
    volume("cp", "a.txt", "set", "my-data:/")
    volume("cp", "set/", "my-data:/copy")
    assert paths() == ["a.txt", "copy/b.txt", "set/b.txt"]
    volume("snapshot", "my-data", "before")

    command = (
        'cd "$GARDU_VOLUME_MY_DATA"; cat set/b.txt; echo $NODE_RANK >>out$NODE_RANK; rm -f a.txt'
    )
    job, log = run(client, command, volumes=["my-data"], nodes=2)
    assert (job.state, log.count("set/b.txt")) == ("succeeded", 2)
    assert paths() == ["copy/b.txt", "out0", "out1", "set/b.txt"]
    assert "Staged" not in log
    assert "24 bytes, of which 14 bytes had" in run(client, "true", volumes=["my-data:ro"])[1]

    assert "add -r" in volume("rm", "my-data:/set", status=2)
    assert "before-restore-" in volume("restore", "my-data", "before")
    listed = json.loads(volume("ls", "my-data:/set", "--json"))
    assert [(file["path"], file["size_bytes"]) for file in listed] == [("set/b.txt", 10)]
    volume("cp", "my-data:/set", "my-data:/a.txt", "back")
    assert [(tmp_path / "back" / name).read_text() for name in ("a.txt", "set/b.txt")] == [
        "a.txt\n",
        "set/b.txt\n",
    ]
    assert "no volume 'nothing'" in volume("cp", "a.txt", "nothing:/", status=4)
    volume("rm", "-r", "my-data")
    assert list(client.volumes) == []


def test_staging_is_not_on_the_meter(embedded, tmp_path):
    client = embedded.customer()
    client.volumes.create("data")
    (tmp_path / "file").write_text("staged")
    client.volumes.upload(tmp_path / "file", "data")
    [chunk] = embedded.data_dir.glob(f"blobs/{client.org_id}/chunks/*/*")
    chunk.rename(tmp_path / "away")  # The store now fails, and the node keeps trying.
    job = client.submit({"command": "cat $GARDU_VOLUME_DATA/file", "volumes": ["data:ro"]})
    up_log = embedded.services["up"].log_file
    eventually(lambda: up_log.read_text().count("a store has failed") >= 3, "the node's tries")
    waiting = client.job(job.id)
    assert (waiting.state, waiting.attempts[0].started_at) == ("starting", None)
    (tmp_path / "away").rename(chunk)
    assert client.wait(job.id).state == "succeeded"
    assert "staged" in log_of(client, job)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as server:
        yield server


@pytest.fixture(scope="module")
def apart(tmp_path_factory, postgres, bucket):
    """Nothing shares a disk: not the nodes, and not the two APIs."""
    folder = tmp_path_factory.mktemp("apart")
    settings = {"store": bucket.url, "log_archive_seconds": 0, "node_dead_seconds": 8}
    with Separate(folder, postgres, nodes=0, **settings) as stack:
        port = free_port()
        stack.spawn("api2", "api", "--port", port, env=stack.env | {"GARDU_DATA_DIR": folder / "2"})
        for name in "abc":
            stack.join(name, slots=1, **{"shared-dir": None})
        stack.other_url = f"http://127.0.0.1:{port}"
        stack.services["api2"].until(lambda: stack.is_ready(stack.other_url), "the second API")
        yield stack
        stack.assert_sound()
        assert list(folder.glob("*/blobs")) == []


def test_code_volumes_outputs_and_logs_live_in_the_bucket(apart, bucket, tmp_path):
    customer = apart.customer()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/job.sh").write_text(
        'tee $GARDU_OUTPUT_DIR/copy <$GARDU_VOLUME_DATA/in; echo back >"$GARDU_VOLUME_DATA/out"'
    )
    (tmp_path / "in").write_text("through the bucket\n")
    with Client(apart.other_url, customer.key) as client:
        client.volumes.create("data")
        client.volumes.upload(tmp_path / "in", "data")
        code_id = client.upload_code(tmp_path / "code").id
        job, log = run(client, "sh job.sh", code=code_id, volumes=["data"])
        assert job.state == "succeeded", log
        [output] = client.download(job.id, tmp_path / "outputs")
        [written] = client.volumes.download("data", "out", tmp_path)
        assert (output.read_text(), written.read_text()) == ("through the bucket\n", "back\n")
        # Two chunks, the code, the output and at last the log.
        eventually(lambda: len(bucket.keys(customer.org_id)) == 5, "the archived log")
        assert log_of(client, job) == log
        assert "".join(client.logs(job.id, offset=10)) == log[10:]


def settled_round(stack, job):
    with psycopg.connect(stack.env["GARDU_DATABASE_URL"]) as database:
        query = "SELECT max(settled_round) FROM attempts WHERE job_id = %s"
        return database.execute(query, [job.id]).fetchone()[0]


def test_nodes_with_no_shared_mount_resume(apart, tmp_path):
    client = apart.customer()
    command = f"""
        cd $GARDU_CHECKPOINT_DIR
        if [ $GARDU_ATTEMPT = 2 ]; then echo resumed: $(cat */*); exit; fi
        mkdir step-1; echo shard-$NODE_RANK >step-1/$NODE_RANK; touch {tmp_path}/$NODE_RANK
        {wait_for_file(tmp_path / "1")}
        [ $NODE_RANK = 1 ] || echo '{{"checkpoint": "step-1"}}' >>$GARDU_PROGRESS_FILE
        echo alone: $(ls step-1)
        sleep 600
    """
    job = client.submit({"command": command, "nodes": 2})
    assert sorted(await_log(client, job, r"alone: (.*)", 2)) == ["0", "1"]
    eventually(lambda: settled_round(apart, job), "the upload")
    apart.services[client.job(job.id).attempts[0].nodes[1]].kill(with_descendants=True)
    ended = client.wait(job.id)
    assert (ended.state, ended.attempts[0].reason.code) == ("succeeded", "node_lost")
    assert log_of(client, job).count("resumed: shard-0 shard-1") == 2

    later, log = run(client, "cat $GARDU_RESUME_DIR/*/*", resume_from=job.id)
    assert (later.state, log) == ("succeeded", "shard-0\nshard-1\n")
