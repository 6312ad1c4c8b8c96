"""Volumes and outputs while their jobs run: with no shared folder, with one, and on FUSE."""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.file_model import Model
from tests.support.jobs import log_of, run
from tests.support.processes import ROOT, gardu, program
from tests.support.two_nodes import two_nodes

TOOLS = ["sh", "-c", (ROOT / "tests/support/everyday_tools.sh").read_text(), "tools"]


@pytest.fixture(scope="module")
def hub_url():
    """Enough of the Hugging Face hub to download one model."""
    import numpy
    import safetensors.numpy

    weights = safetensors.numpy.save({"weight": numpy.ones(1000)})

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(weights).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(weights)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{hub.server_port}"
        hub.shutdown()


@pytest.fixture(scope="module", params=["apart", "shared", "fuse"])
def nodes(request, tmp_path_factory, hub_url):
    folder = tmp_path_factory.mktemp(request.param)
    with two_nodes(folder, request.param, {"HF_ENDPOINT": hub_url}) as stack:
        yield stack


def test_everyday_programs_work_in_a_volume_and_on_what_it_has_kept(nodes, hub_url, tmp_path):
    program("rsync", "rsync")
    client = nodes.customer()
    client.volumes.create("data")
    # SQLite's write-ahead log needs shared memory, which a network file system does not give.
    env = {"HF_ENDPOINT": hub_url, "JOURNAL_MODE": "TRUNCATE" if nodes.mode == "fuse" else "WAL"}
    for step in "make", "check":
        command = ["sh", "-c", '"$@" "$GARDU_VOLUME_DATA"', "sh", *TOOLS, step]
        job, log = run(client, command, volumes=["data"], env=env)
        assert (job.state, "saved" in log, "conflict" in log) == ("succeeded", False, False), log
    access = {"GARDU_URL": nodes.url, "GARDU_API_KEY": client.key}
    copied = gardu("volume", "cp", "data:/", tmp_path / "copy", **access)
    assert copied.returncode == 0, copied.stderr
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"PATH": path, "HOME": tmp_path}
    subprocess.run([*TOOLS, "check", tmp_path / "copy"], env=env, check=True)


def test_two_jobs_that_append_under_a_lock_lose_no_row(nodes, tmp_path):
    if nodes.mode == "apart":
        pytest.skip("only a shared folder has locks")
    client = nodes.customer()
    client.volumes.create("data")
    # Each row's number is the count of those before it, so a lock that fails shows too.
    command = """
        cd $GARDU_VOLUME_DATA; touch rows $NAME; until [ -e a -a -e b ]; do sleep 0.05; done
        for n in $(seq 100); do flock rows sh -c 'echo $(wc -l <rows) $NAME >>rows'; done
    """
    spec = {"command": command, "volumes": ["data"]}
    for job in [client.submit(spec | {"env": {"NAME": name}}) for name in "ab"]:
        assert client.wait(job.id).state == "succeeded", log_of(client, job)
    [file] = client.volumes.download("data", "rows", tmp_path)
    numbers, names = zip(*map(str.split, file.read_text().splitlines()), strict=True)
    assert (list(map(int, numbers)), names.count("a")) == (list(range(200)), 100)
    assert [file.path for file in client.volumes.files("data")] == ["a", "b", "rows"]


def test_no_saved_file_is_lost_or_torn_whatever_is_killed(nodes, tmp_path):
    with closing(Model(nodes, tmp_path, seed=1)) as model:
        model.change(20)
        model.hold_files_open()
        for fault in model.kill_agent, model.kill_server, model.snapshot, model.lose_node:
            model.change(10)
            fault()
        model.close_files(["outputs"])
        model.change(10)
        model.end()
