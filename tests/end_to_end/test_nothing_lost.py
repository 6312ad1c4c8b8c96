"""Files that pass a limit or cannot be stored, and what erasure leaves, with real processes."""

import os
import re

import pytest

from tests.support.jobs import run
from tests.support.processes import eventually, gardu
from tests.support.stacks import Embedded

LIMITS = {"max_output_bytes": 2**22, "max_output_files": 8, "max_volume_files": 2}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("limited"), **LIMITS) as made:
        yield made
        made.assert_sound()


def downloaded(client, job, folder):
    files = client.download(job.id, folder)
    assert sorted(files) == sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_a_model_saved_in_the_jobs_folder_is_an_output(limited, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "save.py").write_text("print('weights', file=open('out/model.pt', 'w'))")
    (code / "main.py").write_text("import os; os.mkdir('out'); import save")
    client = limited.customer()
    job, _ = run(client, "python main.py", code=client.upload_code(code).id)
    assert downloaded(client, job, tmp_path / "got") == {"out/model.pt": b"weights\n"}


def test_outputs_past_the_limits_stay_on_their_nodes_and_come_with_the_download(limited, tmp_path):
    (tmp_path / "weights").write_bytes(weights := os.urandom(2**22 + 100))
    lines = [f"cd $GARDU_OUTPUT_DIR; cp {tmp_path}/weights shard-$NODE_RANK", "mkdir images"]
    lines += ["for n in 1 2 3 4 5 6; do echo $n > images/$NODE_RANK-$n; done"]
    client = limited.customer()
    job, log = run(client, "\n".join(lines), nodes=2)
    assert (job.state, job.reason.code) == ("failed", "outputs_too_large")
    assert re.search(
        f"kept until 20.* Fetch them with 'gardu download {job.id}'", job.reason.message
    )
    assert (len(list(client.outputs(job.id))), log.count(" for 7d, until ")) == (8, 2)
    images = {f"images/{rank}-{n}": f"{n}\n".encode() for rank in (0, 1) for n in range(1, 7)}
    everything = images | {"shard-0": weights, "shard-1": weights}
    assert downloaded(client, job, tmp_path / "got") == everything

    limited.services["up"].stop()
    limited.start()
    assert downloaded(client, job, tmp_path / "again") == everything


def test_changes_that_a_volume_cannot_take_are_kept_even_if_the_job_failed(tmp_path):
    with Embedded(tmp_path, nodes=0, **LIMITS) as stack:
        stack.join("apart", **{"shared-dir": None})
        client = stack.customer()
        client.volumes.create("results")
        write = (
            r"cd $GARDU_VOLUME_RESULTS; for n in 1 22 333 $(printf '\377'); do echo $n > $n; done"
        )
        kept = {"volumes/results/333": b"333\n", "volumes/results/\udcff": b"\xff\n"}
        for code, reason in ((0, "volume_not_saved"), (3, "job_failed")):
            job, _ = run(client, f"{write}; exit {code}", volumes=["results"])
            assert (job.reason.code, "gardu download" in job.reason.message) == (reason, True)
            assert downloaded(client, job, tmp_path / reason) == kept
        assert [file.path for file in client.volumes.files("results")] == ["1", "22"]


def test_a_job_that_overfills_a_mounted_volume_is_stopped_and_the_next_can_make_room(limited):
    client = limited.customer()
    client.volumes.create("results")
    write = "cd $GARDU_VOLUME_RESULTS; for n in 1 22 333; do echo $n > $n; done; sleep 600"
    job, _ = run(client, write, volumes=["results"])
    assert (job.reason.code, "later jobs" in job.reason.message) == ("volume_not_saved", True)
    job, log = run(client, "cd $GARDU_VOLUME_RESULTS; sleep 2; rm 1 22", volumes=["results"])
    assert job.state == "succeeded", log
    assert [file.path for file in client.volumes.files("results")] == ["333"]


def test_a_name_that_the_server_refuses_costs_no_other_file(limited, tmp_path):
    deep = "/".join(["d" * 250] * 5)
    client = limited.customer()
    job, _ = run(client, f"mkdir -p {deep}; touch {deep}/a; echo larger > b")
    assert (job.reason.code, [o.path for o in client.outputs(job.id)]) == ("collect_failed", ["b"])
    assert downloaded(client, job, tmp_path) == {"b": b"larger\n", f"{deep}/a": b""}


def test_a_path_too_long_to_read_costs_no_other_file(limited, tmp_path):
    nest = "import os\nfor _ in range(20): os.mkdir('d' * 250); os.chdir('d' * 250)"
    client = limited.customer()
    job, _ = run(client, f'echo w > $GARDU_OUTPUT_DIR/model.pt; python -c "{nest}"')
    assert (job.reason.code, "too long" in job.reason.message) == ("collect_failed", True)
    assert downloaded(client, job, tmp_path) == {"model.pt": b"w\n"}


@pytest.mark.parametrize("large_attempt", [1, 2])
def test_a_later_attempts_file_has_the_name_wherever_each_lies(limited, tmp_path, large_attempt):
    lines = ["echo $GARDU_ATTEMPT > model.pt"]
    lines += [f"if [ $GARDU_ATTEMPT = {large_attempt} ]; then truncate -s 5M model.pt; fi"]
    client = limited.customer()
    job, _ = run(client, "\n".join([*lines, "exit $((2 - GARDU_ATTEMPT))"]), retries=1)
    [(name, content)] = downloaded(client, job, tmp_path).items()
    assert (name, content[:2]) == ("model.pt", b"2\n")


def test_outputs_survive_a_store_that_is_away_for_longer_than_the_timeout(tmp_path):
    settings = {"collect_timeout_seconds": 2, "max_grace_seconds": 0, "store": tmp_path / "store"}
    brief = "import gardu_server.jobs.states as s; s.KILL_TIMEOUT_SECONDS = 1"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif 'up' in sys.orig_argv: {brief}")
    stack = Embedded(tmp_path, nodes=1, **settings)
    stack.env["PYTHONPATH"] = tmp_path
    with stack:
        client = stack.customer()
        (tmp_path / "store/blobs").mkdir(parents=True, exist_ok=True)
        (tmp_path / "store/blobs" / client.org_id).write_text("in the way")
        job, _ = run(client, "echo weights > model.pt")
        assert job.reason.code == "collect_timeout"
        assert downloaded(client, job, tmp_path / "got") == {"model.pt": b"weights\n"}


def test_erasure_reaches_the_mount_and_the_nodes(limited, tmp_path):
    (tmp_path / "rows").write_text("rows")
    left = {}
    for client in (erased := limited.customer(), limited.customer()):
        client.volumes.create("data")
        client.volumes.upload(tmp_path / "rows", "data")
        command = "touch $GARDU_CHECKPOINT_DIR/step-1; truncate -s 5M $GARDU_OUTPUT_DIR/big"
        job, _ = run(client, command, volumes=["data:ro"])
        patterns = [f"shared/checkpoints/{job.id}", f"nodes/*/**/files/{client.org_id}"]
        patterns += [f"shared/caches/folders/{client.org_id}"]
        patterns += [f"nodes/*/**/undelivered/*/{job.attempts[0].id}"]
        left[client.org_id] = [next(limited.data_dir.glob(pattern)) for pattern in patterns]
    done = gardu("admin", "erase-org", erased.org_id, "--yes", "--data-dir", limited.data_dir)
    assert done.returncode == 0, done.stderr
    gone, [kept] = left.pop(erased.org_id), left.values()
    eventually(lambda: not any(path.exists() for path in gone), "the erasure on the node")
    assert all(path.exists() for path in kept)


def test_checkpoints_on_the_mount_are_counted_until_their_owner_deletes_them(limited):
    client = limited.customer()
    job, _ = run(client, "head -c 5000 /dev/zero > $GARDU_CHECKPOINT_DIR/step-1")
    folder = limited.data_dir / "shared/checkpoints" / job.id
    env = {"GARDU_URL": limited.url, "GARDU_API_KEY": client.key}
    assert re.search(rf"{job.id} .* 4.9 KiB", gardu("storage", "ls", **env).stdout)
    done = gardu("storage", "rm", "checkpoints", job.id, **env)
    assert done.stdout == f"Deleted the checkpoints of {job.id}: 4.9 KiB.\n"
    eventually(lambda: not folder.exists(), "the deletion on the mount")
