"""Keeps what this release promises: `python -m tests.promises.release`, once, as it is released."""

import gzip
import json
import sys
import tarfile
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from gardu_server.core.settings import Settings
from gardu_server.identity.login import passwords
from gardu_server.jobs import cleanup
from gardu_server.ops.backup import backups
from gardu_server.ops.schema import open_platform
from tests.promises import surface
from tests.support.dashboard import PASSWORD, add_person, furnished

RELEASES = Path(__file__).with_name("releases")


def read(release, name):
    return json.loads(gzip.decompress((release / f"{name}.json.gz").read_bytes()))


def write(release, name, value):
    packed = gzip.compress(json.dumps(value).encode(), mtime=0)
    (release / f"{name}.json.gz").write_bytes(packed)


def _fill(folder):
    """A data folder and its backup. Return what the API answered about it."""
    open_platform(Settings(data_dir=folder / "data"), migrate=True).close()
    world, customer, ids = furnished(data_dir=folder / "data", log_archive_seconds=0)
    with closing(world):
        add_person(world, customer, "owner", password_hash=passwords.hashed(PASSWORD, None))
        node = next(node for node in world.nodes if node.process_of(ids["job_id"]))
        attempt_id = node.process_of(ids["job_id"]).assignment.attempt_id
        route = f"/v1/agent/attempts/{attempt_id}/output?path=model"
        world.http(node.credential).put(route, content=b"weights").raise_for_status()
        world.finish(ids["job_id"])
        cleanup.archive_logs(world.platform)
        ids |= {"volume": "data", "name": "chat", "month": "2026-11"}
        ids["output_id"] = next(customer.client.outputs(ids["job_id"])).id
        answers = {}
        for path in surface.openapi()["paths"]:
            http = world.admin if "/admin/" in path else customer.http
            if path.startswith("/v1/") and {*_parameters(path)} <= ids.keys():
                answer = http.get(path.format_map(ids))
                kind = answer.headers["Content-Type"]
                if answer.is_success and kind.startswith(_COMPARED) and path not in _NOT_STORED:
                    answers[path.format_map(ids)] = content_of(answer)
        backups.back_up(world.platform, folder / "backup", with_files=True)
        keys = {"customer": customer.key, "admin": world.admin_key, "node": node.credential}
        return {"now": world.now.isoformat(), "keys": keys, "answers": answers}


_COMPARED = "application/json", "application/octet-stream", "text/plain"
_NOT_STORED = "/v1/recipes", "/v1/limits"


def _parameters(path):
    return [part[1:-1] for part in path.split("/") if part.startswith("{")]


def content_of(answer):
    return answer.json() if "json" in answer.headers["Content-Type"] else answer.text


def main():
    if (release := RELEASES / version("gardu")).exists():
        sys.exit(f"{release} exists, and a release never changes; raise the version first")
    with tempfile.TemporaryDirectory() as folder:
        recorded = _fill(Path(folder))
        release.mkdir(parents=True)
        with tarfile.open(release / "data.tar.xz", "w:xz") as packed:
            for name in ("data", "backup"):
                packed.add(Path(folder, name), name)
    write(release, "answers", recorded)
    promised = {"openapi": surface.openapi(), "agent": surface.agent_messages()}
    write(release, "surface", promised | {"names": surface.names()})


if __name__ == "__main__":
    main()
