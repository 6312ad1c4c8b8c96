"""The gateway over HTTP, with a fake clock and scripted replicas."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import NamedTuple

import pytest
from sqlalchemy import event, text
from websockets.exceptions import InvalidStatus

from gardu.protocol.access import REPLICA, SERVICE, ReplicaState
from gardu.protocol.streams import Stream
from gardu_server.identity.permissions import SYSTEM
from gardu_server.ops import reconciliation
from gardu_server.serving import tokens, traffic
from gardu_server.serving.controller import Controller
from gardu_server.serving.gateway import journal, state
from tests.support.links import ScriptedLink
from tests.support.processes import eventually
from tests.support.recovery import on_sqlite

USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
PRICES = {"input_price_idr_per_million": 40_000, "output_price_idr_per_million": 110_001}
COST_MICRO_IDR = 610_003


@pytest.fixture
def world(new_world, monkeypatch):
    monkeypatch.setattr(state, "_PERIOD_SECONDS", 0.1)
    monkeypatch.setattr(state, "_REFRESH_TIMEOUT_SECONDS", 60)
    return new_world(node_dead_seconds=86400, max_prompt_bytes=2000)


class Request(NamedTuple):
    stream: Stream
    data: bytes


class Replica(ScriptedLink):
    """Its engine answers at once, unless the prompt is "wait"."""

    def __init__(self, world, node, job):
        self.job_id, self.requests, self.abandoned = job.job_id, [], []
        self._begun = set()
        super().__init__(world, f"agent/attempts/{job.attempt_id}", node.credential, self._handle)

    def answer(self, request, data=None, is_last=True):
        self.call(self._answer(request, data, is_last))

    async def _answer(self, request, data=None, is_last=True):
        body = (json.dumps({"id": self.job_id, "usage": USAGE}) if data is None else data).encode()
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
        answer = head * (request.stream not in self._begun) + chunk + b"0\r\n\r\n" * is_last
        (self._begun.discard if is_last else self._begun.add)(request.stream)
        await request.stream.write(answer)

    async def _handle(self, stream):
        stream.accept()
        if stream.target == REPLICA:
            await stream.write(ReplicaState.READY.value)
        unread = b""
        try:
            while data := await stream.read():
                unread += data
                head, _, body = unread.partition(b"\r\n\r\n")
                if stream.target == SERVICE and body and head.endswith(b": %d" % len(body)):
                    unread, request = b"", Request(stream, body)
                    self.requests.append(request)
                    if json.loads(body).get("prompt") != "wait":
                        await self._answer(request)
        finally:
            self.abandoned += [stream] * (stream in self._begun)


def deploy(world, customer, **spec):
    made = customer.http.post("/v1/endpoints", json={"name": "chat", "command": "x"} | spec).json()
    Controller(world.platform).step()
    world.settle()
    running = [(node, p.assignment) for node in world.nodes for p in node.processes.values()]
    return made["id"], [Replica(world, node, job) for node, job in running]


def ask(http, prompt="a", model="chat", **more):
    return http.post("/openai/v1/completions", json={"model": model, "prompt": prompt} | more)


def held(replicas):
    """The requests that they have not answered."""
    return [(r, f) for r in replicas for f in r.requests if b"wait" in f.data]


def code_of(answer):
    return answer.status_code, answer.json()["error"]["code"]


def publish(world):
    endpoint_id, [replica] = deploy(world, world.customer())
    world.admin.put("/v1/admin/shared-models/sold", json={"endpoint_id": endpoint_id} | PRICES)
    return replica


def await_billed(buyer, requests):
    def rows():
        found = buyer.http.get("/v1/token-usage").json()["items"]
        return found if sum(row["requests"] for row in found) == requests else None

    return eventually(rows, "the tokens to be counted")


def test_every_error_has_openais_shape(world):
    customer = world.customer()
    http, route = customer.http, "/openai/v1/chat/completions"
    deploy(world, customer)
    answers = {
        (401, "invalid_api_key"): [ask(world.http(None)), ask(world.http("wrong"))],
        (403, "forbidden"): [ask(world.admin)],
        (404, "model_not_found"): [ask(http, model="x\0"), ask(world.customer().http)],
        (404, "unknown_url"): [http.post("/openai/v1/responses")],
        (405, "unknown_url"): [http.get(route)],
        (413, "too_large"): [ask(http, "a" * 2000), http.post(route, content=iter([b" " * 2001]))],
        (400, "invalid_request"): [
            *(http.post(route, content=body) for body in (b"", b"[]", b"\xff", b"[" * 999)),
            *(http.post(route, json={"model": "chat", "messages": m}) for m in ([], "a", [{}])),
            *(ask(http, **wrong) for wrong in ({"stream": "yes"}, {"model": 1}, {"prompt": None})),
        ],
    }
    for expected, found in answers.items():
        assert [code_of(answer) for answer in found] == [expected] * len(found)
        assert {*found[0].json()["error"]} == {"message", "type", "param", "code"}


@on_sqlite
def test_a_request_makes_no_query(world, monkeypatch):
    monkeypatch.setattr(state, "_PERIOD_SECONDS", 1)
    customer, statements = world.customer(), []
    publish(world)
    ask(customer.http, model="sold")
    listen = world.platform.engines.writer, "before_cursor_execute"
    event.listen(*listen, lambda *given: statements.append(given[2]))
    assert {ask(customer.http, model="sold").status_code for _ in range(200)} == {200}
    # However slow the machine, keys and wallets are read only with a gateway's own report.
    reads = Counter(
        name for s in list(statements) for name in ("api_keys", "gateways") if f"FROM {name}" in s
    )
    assert reads["api_keys"] <= reads["gateways"] + 1 < 200


@on_sqlite
def test_it_picks_the_replica_with_the_fewest_in_flight_and_then_queues(world):
    customer = world.customer()
    _, replicas = deploy(world, customer, min_replicas=2, max_in_flight=2, queue_timeout=1)
    ids = {replica.job_id for replica in replicas}
    eventually(lambda: {ask(customer.http).json().get("id") for _ in ids} == ids)

    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(ask, customer.http, "wait")]
        [(busy, _)] = eventually(lambda: held(replicas))
        assert busy.job_id not in {ask(customer.http).json()["id"] for _ in range(4)}
        waiting += [pool.submit(ask, customer.http, "wait") for _ in range(3)]
        eventually(lambda: len(held(replicas)) == 4)
        assert code_of(ask(customer.http)) == (503, "queue_timeout")
        for replica, request in held(replicas):
            replica.answer(request)
        assert [answer.result().status_code for answer in waiting] == [200] * 4


def test_a_request_on_a_lost_node_goes_to_another_replica(world):
    customer = world.customer()
    _, replicas = deploy(world, customer, min_replicas=2, gpus_per_node=8)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, customer.http, "wait")
        [lost] = eventually(lambda: [r for r in replicas if r.requests])
        [other] = set(replicas) - {lost}
        node = next(node for node in world.nodes if node.process_of(lost.job_id))
        world.admin.post(f"/v1/admin/nodes/{node.name}/revoke").raise_for_status()
        world.run_for(1)
        other.answer(eventually(lambda: other.requests)[0])
        assert answer.result().json()["id"] == other.job_id


@on_sqlite
def test_a_request_may_wait_longer_than_its_key_is_remembered(world, monkeypatch):
    monkeypatch.setattr(state, "_KEY_KEPT_SECONDS", 0)
    customer = world.customer()
    deploy(world, customer, min_replicas=0, queue_timeout=1)
    assert code_of(ask(customer.http)) == (503, "queue_timeout")


@on_sqlite
def test_a_request_that_breaks_replicas_waits_for_only_one_replacement(world):
    customer = world.customer()
    _, [replica] = deploy(world, customer)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, customer.http, "wait")
        for _ in range(2):
            eventually(lambda found=replica: found.requests, "the request")
            replica.close()
            node = next(node for node in world.nodes if node.processes)
            replica = Replica(world, node, node.process_of(replica.job_id).assignment)
    assert (answer.result().status_code, answer.result().headers["x-should-retry"]) == (
        502,
        "false",
    )


@on_sqlite
def test_only_the_replicas_own_node_gets_its_requests(world):
    _, [real] = deploy(world, customer := world.customer())
    customer.start(gpus_per_node=8)
    [replica], [job] = ([p.assignment for p in n.processes.values()] for n in world.nodes)
    assert (bool(replica.service), job.service) == (True, None)
    with pytest.raises(InvalidStatus):
        Replica(world, world.nodes[1], replica)
    Replica(world, world.nodes[1], job)
    assert {ask(customer.http).json()["id"] for _ in range(4)} == {real.job_id}


def test_a_limited_key_calls_only_its_model_at_its_rates(world):
    customer = world.customer()
    deploy(world, customer)
    customer.http.post("/v1/endpoints", json={"name": "other", "command": "x"})

    def key(**limits):
        made = customer.http.post("/v1/keys", json={"name": "app"} | limits).json()
        return world.http(made["api_key"]), made["id"]

    (own, key_id), (paced, _), (metered, _) = (
        key(endpoint="chat"),
        key(requests_per_minute=3),
        key(tokens_per_minute=15),
    )
    assert [model["id"] for model in own.get("/openai/v1/models").json()["data"]] == ["chat"]
    assert [ask(own, model=name).status_code for name in ("chat", "other")] == [200, 403]
    assert {http.post("/v1/keys", json={"name": "x"}).status_code for http in (own, paced)} == {403}
    for http, allowed, wait_seconds in (paced, 3, 20), (metered, 2, 24):
        *answers, refusal = (ask(http) for _ in range(allowed + 1))
        assert [answer.status_code for answer in answers] == [200] * allowed
        assert code_of(refusal) == (429, "rate_limit_exceeded")
        assert refusal.headers["Retry-After"] == str(wait_seconds)
    stored = text("SELECT until_s FROM key_paces ORDER BY unit")
    until = [world.now.timestamp() + seconds for seconds in (60, 80)]
    eventually(lambda: world.read(lambda tx: tx.scalars(stored).all()) == until, "the paces")
    world.now += timedelta(seconds=20)
    assert [ask(http).status_code for http in (paced, paced, metered)] == [200, 429, 429]
    customer.http.delete(f"/v1/keys/{key_id}")
    assert ask(own).status_code == 401
    assert customer.http.post("/v1/keys", json={"name": "x", "endpoint": "typo"}).status_code == 422


def test_fractions_carry_over_and_an_empty_wallet_is_a_402(world):
    publish(world)
    buyer = world.customer(3)
    for requests, balance_idr in (1, 3), (2, 2), (3, 2), (4, 1), (5, 0):
        assert ask(buyer.http, model="sold").status_code == 200
        [row] = await_billed(buyer, requests)
        assert row["cost_micro_idr"] == requests * COST_MICRO_IDR
        world.now += timedelta(seconds=60)
        tokens.collect_due(world.platform)
        assert buyer.wallet().balance_idr == balance_idr
    assert code_of(ask(buyer.http, model="sold")) == (402, "insufficient_funds")
    buyer.credit(1)
    assert ask(buyer.http, model="sold").status_code == 200
    await_billed(buyer, 6)
    world.assert_sound()
    world.write(lambda tx: tx.execute(text("UPDATE token_records SET input_tokens = 1")))
    assert "tokens come to" in world.read(reconciliation.check, SYSTEM).differences[0]


def test_a_suspended_organisation_cannot_call_a_shared_model(world):
    publish(world)
    buyer = world.customer()
    world.finance.suspend(buyer.org_id)
    eventually(lambda: ask(buyer.http, model="sold").status_code == 403)
    assert code_of(ask(buyer.http, model="sold")) == (403, "suspended")
    world.finance.resume(buyer.org_id)
    assert ask(buyer.http, model="sold").status_code == 200


@on_sqlite
@pytest.mark.parametrize("size", [{}, {"max_tokens": 5000}, {"max_tokens": 500, "n": 10}])
def test_many_requests_at_once_cannot_overdraw_a_wallet(world, size):
    replica, buyer = publish(world), world.customer(500)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, buyer.http, "wait", "sold", **size)
        [request] = eventually(lambda: replica.requests)
        assert code_of(ask(buyer.http, model="sold")) == (429, "funds_in_use")
        replica.answer(request)
    assert [first.result().status_code, ask(buyer.http, model="sold").status_code] == [200, 200]


@on_sqlite
@pytest.mark.parametrize(("usage", "billed"), [({"usage": USAGE}, [7, 6]), ({}, [0, 3])])
def test_an_abandoned_stream_pays_for_what_was_made_and_a_broken_one_nothing(world, usage, billed):
    replica, buyer = publish(world), world.customer()
    choices = ({"choices": [{"text": "a", "index": index}]} for index in (0, 0, 1))
    events = "".join(f"data: {json.dumps(choice | usage)}\n\n" for choice in choices)
    asked = {"model": "sold", "prompt": "wait", "stream": True}

    def begin(number):
        request = eventually(lambda: replica.requests[number:])[0]
        for piece in (events[:9], events[9:]):
            replica.answer(request, piece, is_last=False)
        return request

    with ThreadPoolExecutor(1) as pool:
        begun = pool.submit(begin, 0)
        with buyer.http.stream("POST", "/openai/v1/completions", json=asked) as broken:
            replica.answer(begun.result(), "")  # Only now, or it could be a plain 502.
            assert "replica_failed" in broken.read().decode().splitlines()[-2]
        pool.submit(begin, 1)
        with buyer.http.stream("POST", "/openai/v1/completions", json=asked) as answer:
            assert "usage" not in next(answer.iter_lines())
    eventually(lambda: replica.abandoned, "the cancel")
    [row] = await_billed(buyer, 1)
    assert [row["input_tokens"], row["output_tokens"]] == billed


def test_a_batch_that_is_sent_twice_is_billed_once(world):
    buyer, batch = world.customer(), traffic.Batch(1)
    batch.by_buyer[buyer.org_id, tokens.Tariff("m", 1, 1)].update(requests=1, input_tokens=5)
    for _ in range(2):
        world.write(traffic.report, "gateway", batch, {})
    assert await_billed(buyer, 1)[0]["input_tokens"] == 5


@on_sqlite
def test_refusals_are_400s_that_reach_no_engine_and_cost_nothing(world):
    replica, buyer = publish(world), world.customer()

    def look_at(url, **more):
        part = {"type": "image_url", "image_url": {"url": url}}
        asked = {"model": "sold", "messages": [{"role": "user", "content": [part]}]}
        return buyer.http.post("/openai/v1/chat/completions", json=asked | more)

    ids = buyer.http.post("/openai/v1/embeddings", json={"model": "sold", "input": [[15339, 1917]]})
    refused = [look_at(world.url), look_at(world.url, stream=True), ids]
    assert [code_of(answer) for answer in refused] == [(400, "invalid_request")] * 3
    assert "check_embedding_ctx_length=False" in ids.text
    assert look_at("data:image/png;base64,AAAA").status_code == 200
    assert len(replica.requests) == 1
    assert await_billed(buyer, 1)[0]["input_tokens"] == 7


@on_sqlite
def test_a_refusal_inside_a_stream_is_a_400_and_is_not_retried(world):
    customer = world.customer()
    _, replicas = deploy(world, customer, min_replicas=2)
    ids = {replica.job_id for replica in replicas}
    eventually(lambda: {ask(customer.http).json().get("id") for _ in ids} == ids)

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, customer.http, "wait", stream=True)
        [(replica, request)] = eventually(lambda: held(replicas))
        error = {"message": "Too many.", "param": "n", "code": 400}
        replica.answer(request, f"data: {json.dumps({'error': error})}\n\n")
    assert (answer.result().status_code, answer.result().json()["error"]["param"]) == (400, "n")
    assert len(held(replicas)) == 1


def test_what_a_killed_gateway_had_counted_is_billed_once(world):
    buyer, tariff = world.customer(), tokens.Tariff("m", 1, 1)
    killed, reported = journal.Journal(world.platform, "killed"), traffic.Batch(1)
    reported.by_buyer[buyer.org_id, tariff].update(requests=1, input_tokens=1)
    world.write(traffic.report, "killed", reported, {})
    for batch_number, count in (1, 1), (2, 10), (2, 100), (3, 1000):
        killed.append(batch_number, buyer.org_id, tariff, Counter(requests=1, input_tokens=count))
    journal.recover(world.platform)
    assert await_billed(buyer, 1)[0]["input_tokens"] == 1  # It still lives.
    killed.close()
    for _ in range(2):
        journal.recover(world.platform)
    assert await_billed(buyer, 4)[0]["input_tokens"] == 1111


@on_sqlite
def test_tokens_stay_on_disk_until_the_database_has_them(world, monkeypatch):
    publish(world)
    buyer = world.customer()
    assert ask(buyer.http, model="sold").status_code == 200
    await_billed(buyer, 1)
    [path] = (world.platform.settings.data_dir / "token-counts").iterdir()
    eventually(lambda: not path.read_bytes(), "the journal to be emptied")
    with monkeypatch.context() as patch:
        patch.setattr(tokens, "record", lambda *_: 1 / 0)
        assert ask(buyer.http, model="sold").status_code == 200
        eventually(lambda: buyer.org_id in path.read_text(), "the tokens to be on disk")
    await_billed(buyer, 2)
    eventually(lambda: not path.read_bytes(), "the journal to be emptied")
