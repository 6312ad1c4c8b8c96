"""The caches' bound and the real libraries, on a node with no shared mount."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import eventually, program
from tests.support.stacks import Embedded

HUB = "~/.cache/huggingface/hub"
WEIGHTS = b"weights"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("warm"), nodes=0) as made:
        made.join("a", **{"shared-dir": None, "cache-gb": 0.01})
        yield made
        made.assert_sound()


def add(client, name, megabytes):
    job, log = run(client, f"head -c {megabytes}MB /dev/zero > {HUB}/{name}")
    assert job.state == "succeeded", log
    return log


def cached(stack, client):
    files = stack.folder.glob(f"*/cache/folders/{client.org_id}/downloads.*/files/hub/*")
    return sorted(file.name for file in files)


def test_the_hubs_client_downloads_once_and_leaves_no_token(stack):
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(WEIGHTS).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()

        def do_GET(self):
            downloads.append(self.path)
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

    script = (
        "import huggingface_hub as hub\n"
        "print(hub.get_token(), open(hub.hf_hub_download('org/model', 'weights')).read())\n"
        "open(hub.constants.HF_TOKEN_PATH, 'w').write('hf_mine')"
    )
    client = stack.customer()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        logs = [run(client, ["python", "-c", script], env=env)[1] for _ in range(2)]
        hub.shutdown()
    assert all("None weights" in log for log in logs), logs
    assert len([path for path in downloads if path.endswith("/weights")]) == 1


def test_the_least_recently_used_goes_but_never_one_in_use(stack, tmp_path):
    busy, old, recent, new = (stack.customer() for _ in range(4))
    add(busy, "model", 3)
    running = busy.submit({"command": f"echo ready; {wait_for_file(tmp_path / 'go')}"})
    await_log(busy, running, "ready")
    add(recent, "model", 3)
    add(old, "model", 3)
    run(recent, "true")
    add(new, "model", 3)
    eventually(lambda: not cached(stack, old), "the eviction")
    assert [cached(stack, client) for client in (busy, recent, new)] == [["model"]] * 3
    (tmp_path / "go").touch()


def test_a_cache_that_outgrows_the_bound_begins_again(stack):
    client = stack.customer()
    add(client, "huge", 11)
    eventually(lambda: not cached(stack, client), "the eviction")
    add(client, "small", 1)
    run(client, f"touch {HUB}/blob.incomplete")
    eventually(lambda: cached(stack, client) == ["small"], "only whole files")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a scratch disk")
def test_a_job_with_a_scratch_disk_keeps_only_what_fits(stack):
    stack.services.pop("a").stop()
    sizes = {"shared-dir": None, "cache-gb": 0.01, "scratch-gb": 0.096}
    stack.join("b", runtime=program("bwrap", "bubblewrap") and "sandbox", **sizes)
    client = stack.customer()
    add(client, "first", 6)
    job, _ = run(client, f"head -c 60MB /dev/zero > {HUB}/over-its-disk")
    assert (job.reason.code, cached(stack, client)) == ("disk_full", ["first"])
    assert "not kept: there is no room" in add(client, "second", 6)
    add(client, "second", 6)
    assert cached(stack, client) == ["second"]
