"""What a writable volume must do while two nodes use it, under any runtime or provider."""

import tempfile
from pathlib import Path

from tests.support.jobs import await_log, log_of
from tests.support.processes import eventually

# Side 0 holds `whole` open and half-written, until the test uploads `go`.
_COMMAND = """
cd $GARDU_VOLUME_DATA
side=${SIDE:-$NODE_RANK}
if [ $side = 0 ]; then exec 3>whole; printf half >&3; fi
echo side $side >from-$side
until grep -qs side from-$((1 - side)); do sleep 0.1; done
echo "saw $(cat from-$((1 - side)))"
until [ -e go ]; do sleep 0.1; done
if [ $side = 0 ]; then printf ' and the rest' >&3; exec 3>&-; fi
"""
AS_TWO_NODES = [{"nodes": 2}]
AS_TWO_JOBS = [{"env": {"SIDE": side}} for side in "01"]


def check(client, tmp_path, specs, *, then="", meanwhile=lambda volume: None):
    """Makes the volume `data`, and returns the finished jobs. `then` ends their command."""

    def upload(name, text):
        (tmp_path / name).write_text(text)
        client.volumes.upload(tmp_path / name, "data", name)

    def stored(snapshot=None):
        files = client.volumes.download(
            "data", "", tempfile.mkdtemp(dir=tmp_path), snapshot=snapshot
        )
        return {Path(file).name: Path(file).read_text() for file in files}

    volume = client.volumes.create("data")
    upload("whole", "old")
    jobs = [client.submit({"command": _COMMAND + then, "volumes": ["data"], **s}) for s in specs]
    written = {"from-0": "side 0\n", "from-1": "side 1\n"}
    for job, side in (jobs[0], 1), (jobs[-1], 0):
        await_log(client, job, f"saw side {side}")
    eventually(lambda: written.items() <= stored().items(), "the running job's files")
    # A snapshot makes each node save at once all that it would ever save of the open file.
    assert stored(client.volumes.snapshot("data").name) == written | {"whole": "old"}
    meanwhile(volume)
    assert {client.job(job.id).state for job in jobs} == {"running"}

    upload("go", "")
    jobs = [client.wait(job.id) for job in jobs]
    for job in jobs:
        assert job.state == "succeeded", (job.reason, log_of(client, job))
    assert stored() == written | {"whole": "half and the rest", "go": ""}
    return jobs
