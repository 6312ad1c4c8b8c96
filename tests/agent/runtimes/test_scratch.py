"""Real jobs on scratch disks of 48 MB a slot, and what one job leaves for the next."""

import os
import secrets
import shutil
import subprocess
import zipfile

import psutil
import pytest

from gardu.units import format_bytes
from gardu_agent.storage import disk_image
from tests.agent.runtimes.conftest import HERE, QUICK_PIP, SETTINGS
from tests.support import live_volume
from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import eventually, program
from tests.support.stacks import Embedded

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a scratch disk")

LIMIT = format_bytes(45 * 2**20)


@pytest.fixture(scope="module", params=HERE[:1])
def stack(request, tmp_path_factory):
    """Not under Podman: to either engine, a scratch disk is only folders to mount."""
    folder = tmp_path_factory.mktemp(request.param)
    runtime = "container"
    if request.param == "sandbox":
        runtime = program("bwrap", "bubblewrap") and "sandbox"
    limits = {"max_output_bytes": 2**20, "max_volume_files": 8}
    with Embedded(folder, nodes=0, **SETTINGS, **limits) as made:
        made.kind, made.exposed = request.param, folder / "exposed"
        made.exposed.mkdir()
        made.exposed.chmod(0o755)
        sizes = {"scratch-gb": 0.096, "packages-gb": 0.003, "shared-dir": None}
        made.agent = made.join("a", runtime=runtime, env=QUICK_PIP, expose=made.exposed, **sizes)
        yield made
        made.assert_sound()


def mounts(stack):
    places = (found.mountpoint for found in psutil.disk_partitions(all=True))
    return [place for place in places if place.startswith(f"{stack.folder}/a/")]


def await_clean(stack):
    def loop_devices():
        listed = subprocess.check_output(["losetup", "--output=BACK-FILE"], text=True)
        return any(f"{stack.folder}/a/{part}/" in listed for part in ("attempts", "undelivered"))

    attempts = stack.folder / "a/attempts"
    eventually(lambda: not (mounts(stack) or loop_devices() or any(attempts.iterdir())), "clean-up")


def with_volume(stack, tmp_path):
    client = stack.customer()
    client.volumes.create("data")
    for name in ("old/rows", "log", "stale"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(f"{name}\n")
        client.volumes.upload(tmp_path / "data" / name, "data", f"/{name}")
    return client


def test_all_that_a_job_can_write_is_on_one_disk_of_its_gpus_share(stack, tmp_path):
    places = ". ~ /tmp $GARDU_OUTPUT_DIR $GARDU_CHECKPOINT_DIR $GARDU_PROGRESS_FILE"
    command = f"for p in {places} $GARDU_VOLUME_DATA; do stat -fc '%b %S' $p; done | uniq"
    client = with_volume(stack, tmp_path)
    for gpus in (1, 2):
        _, log = run(client, command, gpus_per_node=gpus, volumes=["data"])
        [line] = [line for line in log.splitlines() if not line.startswith("[gardu]")]
        blocks, block_bytes = map(int, line.split())
        assert 0.85 * 48e6 * gpus < blocks * block_bytes <= 48e6 * gpus


@pytest.mark.runtime("sandbox")
@pytest.mark.parametrize(
    "command",
    [
        "fallocate -l 1G ~/big",
        "python -c \"for n in range(10**6): open(f'/tmp/{n}', 'w').close()\"",
        "cat /dev/zero >> $GARDU_PROGRESS_FILE 2>&- || sleep 600",
    ],
    ids=["fallocate", "empty-files", "ignores-the-error"],
)
def test_a_job_that_fills_its_disk_fails_alone_and_loses_nothing(stack, tmp_path, command):
    neighbour, gate = stack.customer(), stack.exposed / tmp_path.name
    waiting = f"echo up; {wait_for_file(gate)}; head -c 30M /dev/zero > ~/mine; sync ~/mine"
    other = neighbour.submit({"command": waiting})
    await_log(neighbour, other, "up")

    client = with_volume(stack, tmp_path)
    saves = "echo w > model.pt; echo c > $GARDU_CHECKPOINT_DIR/c; echo v > $GARDU_VOLUME_DATA/v"
    job, _ = run(client, f"{saves}; {command}", volumes=["data"])
    gate.touch()
    assert (job.state, job.reason.code, job.refunded_idr) == ("failed", "disk_full", 0)
    assert f"limit of {LIMIT}" in job.reason.message
    assert [output.path for output in client.outputs(job.id)] == ["model.pt"]
    assert neighbour.wait(other.id).state == "succeeded"
    _, log = run(
        client, "cat $GARDU_RESUME_DIR/c $GARDU_VOLUME_DATA/v", volumes=["data"], resume_from=job.id
    )
    assert log.endswith("c\nv\n")
    await_clean(stack)


@pytest.mark.runtime("sandbox")
def test_code_or_checkpoints_that_do_not_fit_are_the_jobs_own_failure(stack, tmp_path):
    client = stack.customer()
    (tmp_path / "rows").write_bytes(b"0" * 50 * 10**6)
    larger, _ = run(client, "head -c 50M /dev/zero > $GARDU_CHECKPOINT_DIR/c", gpus_per_node=2)
    for spec in {"code": client.upload_code(tmp_path).id}, {"resume_from": larger.id}:
        job, _ = run(client, "true", **spec)
        assert (job.reason.code, job.cost_idr) == ("disk_full", 0)
        assert job.reason.message.count(f"limit of {LIMIT}") == 1


@pytest.mark.runtime("sandbox")
def test_each_jobs_own_copy_of_a_volume_is_kept_in_step(stack, tmp_path):
    live_volume.check(stack.customer(), tmp_path, live_volume.AS_TWO_JOBS)


def test_a_volumes_changes_and_kept_files_outlast_a_reboot(stack, tmp_path):
    client, gate = with_volume(stack, tmp_path), stack.exposed / "reboot"
    weights = "head -c 2M /dev/zero | tr '\\0' w > model.pt; head -c 30M /dev/zero > ~/junk"
    rename = "python -c \"import os; os.rename('old', 'new')\""
    changes = f"cd $GARDU_VOLUME_DATA; {rename}; echo more >> log; rm stale"
    command = f"{weights}; {changes}; echo up; {wait_for_file(gate)}; echo last"
    job = client.submit({"command": command, "volumes": ["data"]})
    await_log(client, job, "up")
    stack.agent.kill()
    gate.touch()
    [root] = stack.folder.glob("a/attempts/*")
    eventually(lambda: b"ended_ns" in (root / "control/status").read_bytes(), "the job's end")
    disk_image.unmount_below(root)
    stack.agent.start()
    assert client.wait(job.id).reason.code == "outputs_too_large"
    await_clean(stack)
    [image] = stack.folder.glob(f"a/undelivered/a/{root.name}/scratch.img")
    assert image.stat().st_blocks * 512 < 10 * 2**20  # The junk is gone.
    [file] = client.download(job.id, tmp_path / "got")
    assert (file.name, file.read_bytes()) == ("model.pt", b"w" * 2**21)
    await_clean(stack)
    _, log = run(client, "cd $GARDU_VOLUME_DATA; ls; cat new/rows log", volumes=["data:ro"])
    assert log.splitlines()[1:] == ["log", "new", "old/rows", "log", "more"]


@pytest.mark.runtime("sandbox")
def test_changes_that_a_volume_cannot_take_are_kept_from_either_layer(stack, tmp_path):
    client = with_volume(stack, tmp_path)
    rename = "python -c \"import os; os.rename('old', 'new')\""
    many = "for n in 1 2 3 4 5 6 7 8; do echo $n > $n; done"
    job, _ = run(client, f"cd $GARDU_VOLUME_DATA; {rename}; {many}", volumes=["data"])
    assert job.reason.code == "volume_not_saved"
    await_clean(stack)
    files = client.download(job.id, tmp_path / "got")
    got = {str(f.relative_to(tmp_path / "got/volumes/data")): f.read_text() for f in files}
    assert got == {"new/rows": "old/rows\n", "7": "7\n", "8": "8\n"}


def test_the_next_job_finds_no_file_or_process_of_the_last(stack):
    seconds = str(secrets.randbelow(10**6) + 600)  # Another suite may run this test too.
    leave = f"echo x | tee left ~/left /tmp/left /dev/shm/left; (setsid sleep {seconds} &)"
    assert run(stack.customer(), leave, gpus_per_node=2)[0].state == "succeeded"
    _, log = run(stack.customer(), "find . ~ /tmp /dev/shm -name left; echo none", gpus_per_node=2)
    assert log == "none\n"
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert ["sleep", seconds] not in commands
    await_clean(stack)


@pytest.mark.runtime("sandbox")
def test_a_job_within_its_limit_is_refunded_when_the_disk_under_it_fills(stack):
    (folder := stack.folder / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "tmpfs", folder], check=True)
    try:
        agent = stack.join("small", slots=3, runtime="sandbox")
        client = stack.customer()
        command = "head -c 9M /dev/zero > ~/mine; sync ~/mine; echo up; sleep 600"
        job = client.submit({"command": command, "gpus_per_node": 3})
        await_log(client, job, "up")
        with (folder / "operators-file").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - 700_000)
        job = client.wait(job.id)
        assert "something else filled the disk" in job.reason.message
        assert job.refunded_idr == job.cost_idr
        agent.stop()
        assert not [place for place in psutil.disk_partitions() if f"{folder}/" in place.mountpoint]
    finally:
        subprocess.run(["umount", "--recursive", "--lazy", folder], check=True)


def install(client, folder, megabytes):
    folder.mkdir()
    with zipfile.ZipFile(folder / "big-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("big.py", "#" * megabytes * 10**6)
        about = "Metadata-Version: 2.1\nName: big\nVersion: 1\n"
        wheel.writestr("big-1.dist-info/METADATA", about)
        wheel.writestr("big-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("big-1.dist-info/RECORD", "")
    spec = {"requirements": ["./big-1-py3-none-any.whl"], "env": {"PIP_NO_INDEX": "1"}}
    return run(client, "python -c 'import big'", code=client.upload_code(folder).id, **spec)


@pytest.mark.runtime("sandbox")
def test_packages_are_installed_within_the_limit_and_cached_within_the_bound(stack, tmp_path):
    client = stack.customer()
    job, _ = install(client, tmp_path / "over-the-limit", 50)
    assert (job.reason.code, LIMIT in job.reason.message, job.cost_idr) == ("disk_full", True, 0)
    job, log = install(client, tmp_path / "over-the-bound", 4)
    assert (job.state, "cache cannot take" in log) == ("succeeded", True)
    await_clean(stack)
    left = (stack.folder / "a/packages" / client.org_id).iterdir()
    assert list(left) == []
