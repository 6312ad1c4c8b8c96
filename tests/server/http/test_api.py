import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.exc import OperationalError
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from gardu import Client, InputError
from gardu_server.core.platform import Tx
from tests.support.world import Node

JOB = {"command": "x"}


@pytest.fixture
def http(world):
    return world.customer().http


def test_an_estimate_gives_the_price_and_the_most_that_the_job_can_cost(http):
    def estimate(**spec):
        found = http.post(
            "/v1/estimates", json=JOB | {"nodes": 2, "gpus_per_node": 4} | spec
        ).json()
        return found["price_idr_per_hour"], found["max_cost_idr"]

    assert estimate() == (592_000, None)
    assert estimate(max_runtime="1h", grace_period=0) == (592_000, 592_000)
    assert estimate(max_runtime="1h") == (592_000, 596_933)
    assert estimate(max_runtime="1h", max_cost_idr="500rb") == (592_000, 500_000)
    assert http.get("/v1/jobs").json() == {"items": [], "next_cursor": None}


def test_numbers_in_a_json_body_mean_what_was_typed(http):
    body = '{"command":"x","gpu_type":"CPU","max_cost_idr":500.000,"env":{"A":3.10,"B":false}}'
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    job = http.post("/v1/jobs", content=body.encode("utf-16"), headers=form).json()
    assert (job["gpu_type"], job["max_cost_idr"]) == ("cpu", 500_000)
    assert job["env"] == {"A": "3.10", "B": "false"}
    assert job["created_at"] == "2027-01-15T03:00:00.250000Z"


BAD_BODIES = {
    '{"command": "x", "gpu_per_node": 2}': "gpu_per_node: unknown key; did you mean 'gpus_per",
    '{"command": "x", "nodes": 3}': "nodes: no region or fabric has more than 2",
    '{"command": "x", "gpus_per_node": 9}': "gpus_per_node: the largest cpu node has 8",
    '{"command": "x", "gpu_type": "h200"}': "gpu_type: the fleet has no 'h200'",
    '{"command": "x", "region": "moon"}': "region: cpu is only in default",
    '{"command": "x", "project": "nope"}': "project: there is no project",
    '{"command": "x", "grace_period": "3m"}': "grace_period: may be at most 120s",
    '{"command": "x", "volumes": ["a"]}': "volumes: there is no volume",
    '{"recipe": {}}': "recipe.name: must be one of",
    '{"command": "x", "gpus": 2}': "did you mean 'gpus_per_node'?",
    '{"command": "x", "inputs": "*"}': "inputs: ",
    '{"command": "x", "nodes": true}': "nodes: must be a whole number",
    '{"command": "x", "nodes": 1e400}': "nodes: must be a whole number",
    '{"command": "x", "max_cost_idr": NaN}': "max_cost_idr: ",
    '{"command": "x", "max_cost_idr": 99999999999999999999}': "max_cost_idr: ",
    '{"command": "x", "name": "\\u0000"}': "name: holds a NUL",
    '{"command": "\\ud800"}': "command: ",
    '{"command": "x", "\\ud800": 1}': "unknown key",
    '{"command": "x", "env": {"\\ud800": "1"}}': "env.",
    '{"command": "x", "env": {"A=B": "1"}}': "env.A=B: is not a variable name",
    '{"command": "x", "command": "y"}': "command: is given twice",
    '{"command": []}': "command: is empty",
    '{"command": ': "body: is not JSON",
    "[]": "body: must be a set of",
    "": "body: is required",
    "[" * 20 + "]" * 20: "limit of 16 levels",
    "[" * 100_000: "limit of 16 levels",
}


def test_bad_input_names_the_field_and_changes_nothing(http):
    for body, complaint in BAD_BODIES.items():
        answer = http.post("/v1/jobs", content=body)
        assert (answer.status_code, answer.headers["Content-Type"]) == (
            422,
            "application/problem+json",
        ), body
        assert complaint in answer.json()["detail"], body
    assert http.get("/v1/jobs").json()["items"] == []


def test_bad_urls_are_problems_too(http):
    expected = {
        "/v1/jobs?limit=201": "limit",
        "/v1/jobs?state=done": "state",
        "/v1/jobs?cursor=nonsense": "cursor",
        "/v1/wallet/entries?cursor=after.x": "cursor",
        "/v1/jobs/%00": "url",
        "/v1/usage?from=yesterday": "from",
        "/v1/usage?from=2027-02-01&to=2027-01-01": "from",
        "/v1/usage?group_by=colour": "group_by",
    }
    assert {url: http.get(url).json()["errors"][0]["field"] for url in expected} == expected
    assert http.get("/v1/nowhere").json()["code"] == "not_found"
    assert http.get("/v1/usage?from=2027-01-01T00:00:00+07:00").json()["cost_idr"] == 0


def test_the_gateway_takes_no_websocket(world):
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{world.url[4:]}/openai/v1/models", proxy=None)


def test_the_type_must_be_named_and_priced_in_a_mixed_fleet(world, http):
    Node(world, "other", 1, gpu_type="other")
    assert "is required" in http.post("/v1/jobs", json=JOB).json()["detail"]
    assert "no price" in http.post("/v1/jobs", json=JOB | {"gpu_type": "other"}).json()["detail"]


@pytest.mark.parametrize(("route", "size_bytes"), [("jobs", 2**20 + 1), ("code", 2 * 2**30 + 1)])
def test_an_oversized_body_is_refused_before_it_is_sent(world, route, size_bytes):
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {world.customer().key}"
    with socket.create_connection(("127.0.0.1", int(world.url.rpartition(":")[2])), 60) as raw:
        raw.sendall(f"{head}\r\nContent-Length: {size_bytes}\r\n\r\n".encode())
        assert raw.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_refused_upload_leaves_nothing_behind(new_world, tmp_path):
    world = new_world(max_upload_bytes=1000)
    customer = world.customer()
    assert customer.http.post("/v1/code", content=iter([bytes(600)] * 2)).status_code == 413
    assert "not a whole .tar.gz" in customer.http.post("/v1/code", content=b"Rar!").text
    assert [p for p in (world.platform.settings.data_dir / "blobs").rglob("*") if p.is_file()] == []
    (tmp_path / "weights.bin").write_bytes(random.Random(0).randbytes(200_000))
    with (
        Client(world.url, customer.key) as client,
        pytest.raises(InputError, match=r"weights\.bin"),
    ):
        client.upload_code(tmp_path)


def test_lists_page_through_everything_once(world):
    customer = world.customer()
    job_ids = [customer.submit() for _ in range(5)]
    customer.cancel(job_ids[1])
    seen, params = [], {"limit": 2, "state": "queued"}
    while params.get("cursor", "") is not None:
        page = customer.http.get("/v1/jobs", params=params).json()
        seen += [job["id"] for job in page["items"]]
        params["cursor"] = page["next_cursor"]
    assert seen == [job_ids[n] for n in (4, 3, 2, 0)]


def test_a_log_resumes_from_any_byte(world):
    customer = world.customer()
    job_id = customer.start()
    lines = [f"<b>línea {n}</b>\n" for n in range(40)]
    for line in lines:
        world.nodes[0].print(job_id, line)
    whole = "".join(lines).encode()
    for offset in (0, 5, 300, len(whole), len(whole) + 9):
        answer = customer.http.get(f"/v1/jobs/{job_id}/logs", params={"offset": offset})
        assert answer.content == whole[offset:]
    assert answer.headers["Content-Type"] == "text/plain; charset=utf-8"


def test_an_idempotency_key_replays_only_a_success_of_the_same_request(world):
    poor, other = world.customer(0), world.customer()

    def post(customer, **spec):
        return customer.http.post("/v1/jobs", json=JOB | spec, headers={"Idempotency-Key": '"k"'})

    assert (post(poor).status_code, post(poor).json()["code"]) == (402, "insufficient_funds")
    poor.credit(10**6)
    first, again = post(poor), post(poor)
    assert (again.status_code, again.json()) == (201, first.json())
    assert again.headers["Idempotent-Replayed"] == "true"
    assert post(poor, nodes=2).json()["code"] == "idempotency_key_reused"
    assert post(other).json()["id"] != first.json()["id"]


def test_a_quota_is_shown_with_its_use_and_absent_means_no_limit(world):
    customer = world.customer()
    route = f"/v1/admin/orgs/{customer.org_id}/quota"
    world.admin.put(route, json={"max_gpus": 1, "max_queued_jobs": 9})
    world.admin.put(route, json={"max_gpus": 4, "max_gpu_hours_per_month": 2.5})
    for _ in range(2):
        waiting = customer.start(gpus_per_node=4)
    world.run_for(9)
    assert customer.job(waiting).reason.code == "quota_exceeded"
    assert customer.http.get("/v1/quota").json() == {
        "max_gpus": 4,
        "max_queued_jobs": None,
        "max_gpu_hours_per_month": 2.5,
        "max_storage_gb": None,
        "max_cpus": None,
        "default_max_cpus": 64,
        "cpus_in_use": 0,
        "storage_gb": 0,
        "shares": [],
        "gpus_in_use": 4,
        "queued_jobs": 1,
        "gpu_hours_this_month": 0.01,
    }
    assert "ambiguous" in world.admin.put(route, content='{"max_gpu_hours_per_month": 1.500}').text
    assert world.admin.put("/v1/admin/orgs/org_0/quota", json={}).status_code == 404


def test_submits_that_arrive_together_each_get_their_own_answer(world):
    customer = world.customer()
    customer.set_quota(max_queued_jobs=20)
    bodies = [JOB | {"name": f"n{n}", "nodes": 9 if n % 8 == 7 else 1} for n in range(32)]

    def post(number):
        key = {"Idempotency-Key": f"key-{number % 32}"}
        return customer.http.post("/v1/jobs", json=bodies[number % 32], headers=key)

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(post, range(64)))
    taken = {job.name: job.id for job in customer.client.jobs()}
    assert len(taken) == len(list(customer.client.jobs())) == 20
    for body, answer in zip(bodies * 2, answers, strict=True):
        expected = 422 if body["nodes"] == 9 else 201 if body["name"] in taken else 403
        assert (answer.status_code, answer.json().get("id")) == (expected, taken.get(body["name"]))
    assert sum("Idempotent-Replayed" in answer.headers for answer in answers) == 20


def test_a_submit_whose_commit_is_in_doubt_is_not_done_again(world, monkeypatch):
    customer, commit = world.customer(), Tx.commit

    def commit_then_lose_the_answer(tx):
        commit(tx)
        if tx.topics == {"scheduler"}:
            raise OperationalError("COMMIT", None, Exception("the connection broke"))

    monkeypatch.setattr(Tx, "commit", commit_then_lose_the_answer)
    assert customer.http.post("/v1/jobs", json=JOB).status_code == 503
    assert len(list(customer.client.jobs())) == 1
