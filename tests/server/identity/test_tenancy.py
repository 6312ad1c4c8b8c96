"""Walks the OpenAPI document, so a new route is covered as soon as it exists."""

import io
import re
import secrets
import tarfile
from contextlib import closing

import pytest

from gardu_server.app.api import create_app
from gardu_server.core.platform import Platform
from gardu_server.core.settings import Settings
from gardu_server.jobs import attempts
from gardu_server.jobs.ending import undelivered

PUBLIC = {"/healthz", "/readyz"}
# A route with a body needs a valid one here, or it would be refused for the wrong reason.
REQUESTS = {
    "set_role": {"json": {"role": "viewer"}},
    "change_files": {"json": {}},
    "take_snapshot": {"json": {}},
    "start_import": {"json": {"source": "https://example.invalid/a"}},
    "start_export": {"json": {"target": "s3://bucket", "endpoint": "https://example.invalid"}},
    "upload_file": {"params": {"path": "b"}, "content": b"b"},
    "update_budget": {"json": {"amount_idr": 5}},
    "update_webhook": {"json": {"url": "https://example.com/b"}},
    "download_file": {"params": {"path": "a"}},
}


@pytest.fixture(scope="module")
def operations(tmp_path_factory):
    with closing(Platform(Settings(data_dir=tmp_path_factory.mktemp("unused")))) as platform:
        paths = create_app(platform, lambda: True).openapi()["paths"]
    found = [(method, path, spec) for path in paths for method, spec in paths[path].items()]
    return sorted(found, key=lambda operation: (operation[0] == "delete", -len(operation[1])))


def archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.py"))
    return buffer.getvalue()


def one_of_everything(world, customer):
    """One object of every kind. A new path parameter fails the walk until it is added here."""
    http = customer.http
    code_id = http.post("/v1/code", content=archive()).json()["id"]
    project_id = http.post("/v1/projects", json={"name": f"p-{customer.org_id}"}).json()["id"]
    job_id = customer.start(code=code_id, project=project_id)
    node = next(node for node in world.nodes if node.process_of(job_id))
    attempt_id = node.process_of(job_id).assignment.attempt_id
    world.http(node.credential).put(f"/v1/agent/attempts/{attempt_id}/output?path=a", content=b"x")
    world.write(lambda tx: undelivered.keep(tx, a := attempts.lock(tx, attempt_id), a.nodes[0]))
    sweep = {"command": "x", "gpus_per_node": 1, "sweep": {"grid": {"A": 1}}, "after": job_id}
    offer = {"price_idr": 1, "duration": 60, "gpus_per_node": 1}
    offered = world.admin.post(f"/v1/admin/orgs/{customer.org_id}/reservations", json=offer)
    sweep_id = http.post("/v1/sweeps", json=sweep).json()["id"]
    secret_name = f"S_{customer.org_id.upper()}"
    http.put(f"/v1/secrets/{secret_name}", json={"value": "hunter2"})
    volume, snapshot = secrets.token_hex(16), secrets.token_hex(16)
    customer.volumes.create(volume)
    [sha256] = customer.put(volume, "a", customer.org_id).json()["chunks"]
    customer.volumes.snapshot(volume, snapshot)
    endpoint = {"name": secrets.token_hex(16), "command": "x", "min_replicas": 0}
    endpoint_id = http.post("/v1/endpoints", json=endpoint).json()["id"]
    webhook_id = http.post("/v1/webhooks", json={"url": "https://example.com/a"}).json()["id"]
    paid = customer.top_up(1000)
    world.run_for(1)
    return {
        "name": endpoint["name"],
        "endpoint_id": endpoint_id,
        "webhook_id": webhook_id,
        "delivery_id": http.post(f"/v1/webhooks/{webhook_id}/test").json()["id"],
        "budget_id": http.post("/v1/budgets", json={"amount_idr": 1}).json()["id"],
        "top_up_id": http.post("/v1/top-ups", json={"amount_idr": 1}).json()["id"],
        "document_id": paid.invoice_id,
        "volume": volume,
        "snapshot": snapshot,
        "sha256": sha256,
        "transfer_id": customer.client.transfers.start_import(volume, "copy", f"{volume}:/a").id,
        "secret_name": secret_name,
        "sweep_id": sweep_id,
        "schedule_id": customer.submit(schedule="@daily"),
        "reservation_id": offered.json()["id"],
        "job_id": job_id,
        "output_id": http.get(f"/v1/jobs/{job_id}/outputs").json()["items"][0]["id"],
        "undelivered_id": next(customer.client.undelivered(job_id)).id,
        "member_id": http.post("/v1/members", json={"name": "app", "role": "member"}).json()["id"],
        "key_id": http.post("/v1/keys", json={"name": "spare"}).json()["id"],
        "org_id": customer.org_id,
        "entry_id": customer.entries()[-1].id,
        "attempt_id": attempt_id,
        "code_id": code_id,
        "project_id": project_id,
    }


@pytest.fixture
def tenants(world):
    customers = world.customer(), world.customer()
    return [(customer.http, one_of_everything(world, customer)) for customer in customers]


def test_another_organisations_object_is_a_404_on_every_route(operations, tenants):
    (http, own), (_, foreign) = tenants
    walked = 0
    for method, path, spec in operations:
        names = re.findall(r"{(\w+)}", path)
        # To set a secret of that name makes one's own; test_secrets.py covers it.
        if path.startswith("/v1/admin/") or spec["operationId"] == "set_secret":
            continue
        if names in ([], ["month"]):
            continue
        sent = REQUESTS.get(spec["operationId"], {})
        if spec["operationId"] == "update_endpoint":
            sent = {"json": {"name": own["name"], "command": "y"}}
        if spec["operationId"] == "upload_chunk":  # Any checksum may be one's own.
            names, sent = ["volume"], {"content": own["org_id"]}
        if spec["operationId"] == "download_chunks":
            sent = {"json": {"chunks": [own["sha256"]]}}
            others = {"chunks": [foreign["sha256"]]}
            assert http.post(path.format_map(own), json=others).status_code == 404
        for swapped in (names, *([name] for name in names)):
            theirs, made_up = (
                http.request(method, path.format_map(own | {n: ids(n) for n in swapped}), **sent)
                for ids in (foreign.get, lambda name: "0" * len(foreign[name]))
            )
            said = re.sub("|".join(foreign.values()), lambda m: "0" * len(m[0]), theirs.text)
            assert (theirs.status_code, said) == (404, made_up.text), (method, path)
        if spec["operationId"] in ("delete_code", "delete_outputs", "delete_checkpoints"):
            assert http.delete(path.format_map(own)).json()["code"] == "in_use"  # Its job runs.
        elif spec["operationId"] != "download_undelivered":  # It needs a real agent.
            assert http.request(method, path.format_map(own), **sent).is_success, (method, path)
        walked += 1
    assert walked >= 9
    statuses = [http.get(f"/v1/volumes/{ids['job_id']}.outputs/manifest") for ids in (own, foreign)]
    assert [answer.status_code for answer in statuses] == [200, 404]


def test_no_list_shows_anything_of_another_organisation(operations, tenants):
    (http, own), (_, foreign) = tenants
    seen = http.get("/v1/usage?group_by=job").text
    assert http.get("/v1/jobs", params={"sweep_id": foreign["sweep_id"]}).json()["items"] == []
    for method, path, _ in operations:
        if method == "get" and "{" not in path:
            seen += http.get(path).text
    assert [name for name, id_ in foreign.items() if id_ in seen] == []
    assert {name for name, id_ in own.items() if id_ not in seen} == {
        "delivery_id",
        "output_id",
        "undelivered_id",
        "snapshot",
        "sha256",
    }


def test_a_body_cannot_name_another_organisations_object(tenants):
    (http, _), (_, foreign) = tenants
    kinds = [
        ("code",) * 2,
        ("project",) * 2,
        ("reservation",) * 2,
        ("after", "job"),
        ("resume_from", "job"),
        ("after", "sweep"),
    ]
    for field, kind in kinds:
        answer = http.post("/v1/jobs", json={"command": "x", field: foreign[f"{kind}_id"]})
        assert (answer.status_code, answer.json()["errors"][0]["field"]) == (422, field)
    answer = http.post("/v1/endpoints", json={"name": "x", "model": foreign["job_id"]})
    assert "is not one of your jobs" in answer.json()["detail"]
    assert (
        http.post("/v1/keys", json={"name": "x", "member_id": foreign["member_id"]}).status_code
        == 404
    )


def test_every_route_needs_a_key_and_every_admin_route_an_admins(world, operations):
    customer, nobody = world.customer(), world.http(None)
    node = world.http(world.nodes[0].credential)
    for method, path, _ in operations:
        url = re.sub(r"{\w+}", "x", path.replace("{org_id}", customer.org_id))
        for stranger in (nobody, node):
            expected = 200 if path in PUBLIC else 401
            assert stranger.request(method, url, json={}).status_code == expected, (method, path)
        if path.startswith("/v1/admin/"):
            assert customer.http.request(method, url, json={}).status_code == 403, (method, path)


def test_a_node_reaches_only_its_own_attempts(world, tenants):
    http, own = tenants[0]
    route = f"/v1/agent/attempts/{own['attempt_id']}"
    host, other = (world.http(node.credential) for node in world.nodes)
    assert [who.get(f"{route}/code").status_code for who in (host, other, http)] == [200, 404, 401]
    assert other.put(f"{route}/output?path=b", content=b"x").status_code == 404
    assert host.put(f"{route}/output?path=../b", content=b"x").status_code == 422


def test_every_post_that_creates_something_takes_an_idempotency_key(operations):
    for _, path, spec in operations:
        # An upload is named by its content, so it is idempotent with any key or none.
        if "201" in spec["responses"] and path != "/v1/code":
            assert "Idempotency-Key" in [found["name"] for found in spec["parameters"]], path
