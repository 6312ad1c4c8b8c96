"""The limits on a key's requests, and on an address's requests with a wrong secret."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from limits.storage import memory
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gardu_server.core.errors import RateLimited
from gardu_server.core.settings import Settings
from gardu_server.fleet import joining
from gardu_server.http.limits import RateLimit
from gardu_server.identity import keys
from tests.support.servers import Redis

JOIN = {"token": "wrong", "name": "new", "credential": "x" * 32}
ROUTES = [
    ("GET", "/v1/me", None),
    ("POST", "/v1/jobs", {"command": "x"}),
    ("GET", "/openai/v1/models", None),
    ("GET", "/v1/agent/wheel", None),
    ("GET", "/v1/agent/attempts/a/code", None),
    ("POST", "/v1/agent/join", JOIN),
    ("POST", "/v1/gateways/midtrans/notifications", {"signature_key": "wrong"}),
]
SOCKETS = "agent/connect", "agent/attempts/a/streams", "jobs/j/streams"


@pytest.fixture
def clock(monkeypatch):
    """The limits' own second, which lasts until a test moves it on."""
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(memory, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


@pytest.fixture
def world(new_world, clock):
    return new_world(rate_limit_per_second=3)


def open_socket(world, path, token):
    url, headers = f"ws{world.url[4:]}/v1/{path}", {"Authorization": f"Bearer {token}"}
    with connect(url, additional_headers=headers, proxy=None) as socket:
        socket.recv(30)


def test_a_key_over_its_rate_is_told_when_to_return_and_each_request_counts_once(world, clock):
    customer, other = world.customer(), world.customer()
    bodies = [{"command": "x", "nodes": nodes} for nodes in (1, 9, 1, 1)]
    answers = [customer.http.post("/v1/jobs", json=body) for body in bodies]
    assert [answer.status_code for answer in answers] == [201, 422, 201, 429]
    assert (answers[3].json()["code"], answers[3].headers["Retry-After"]) == ("rate_limited", "1")
    assert other.http.get("/v1/me").is_success
    with pytest.raises(InvalidStatus, match="429"):
        open_socket(world, "jobs/j/streams", customer.key)
    clock.now += 1.001
    assert len(customer.http.get("/v1/jobs").json()["items"]) == 2


def test_a_node_is_not_held_to_a_keys_rate(world):
    node = world.http(world.nodes[0].credential)
    assert {node.get("/v1/agent/attempts/a/code").status_code for _ in range(5)} == {404}


def test_calls_to_models_count_with_a_keys_other_requests(world, clock):
    customer = world.customer()
    assert customer.http.get("/v1/me").is_success
    answers = [customer.http.get("/openai/v1/models") for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    error = answers[2].json()["error"]
    assert (error["type"], error["code"]) == ("rate_limit_error", "rate_limit_exceeded")
    assert answers[2].headers["Retry-After"] == "1"
    refusal = customer.http.get("/v1/me", headers={"Accept-Language": "id"})
    assert refusal.json()["detail"].startswith("Kunci ini boleh membuat 3 permintaan")
    assert world.customer().http.get("/openai/v1/models").is_success
    clock.now += 1.001
    assert customer.http.get("/openai/v1/models").is_success


def test_every_entry_point_limits_wrong_and_missing_secrets(world, clock):
    http = world.http(None)
    for method, path, body in ROUTES:
        for has_key in True, False:
            clock.now += 1.001
            answers = []
            for number in range(4):
                headers = {"Authorization": f"Bearer wrong{number}"} if has_key else {}
                answers.append(http.request(method, path, json=body, headers=headers))
            assert [answer.status_code for answer in answers] == [401, 401, 401, 429], path
            assert ("error" in answers[3].json()) == path.startswith("/openai")
    for path in SOCKETS:
        clock.now += 1.001
        statuses = []
        for number in range(4):
            with pytest.raises((InvalidStatus, ConnectionClosed)) as refusal:
                open_socket(world, path, f"wrong{number}")
            statuses.append(refusal.type is InvalidStatus and refusal.value.response.status_code)
        assert [status == 429 for status in statuses] == [False, False, False, True], path


def test_a_flood_locks_nobody_out_and_is_looked_up_together(world, monkeypatch):
    token = world.admin.post("/v1/admin/join-tokens").json()["token"]
    stranger, lookups = world.http(None), []

    def guess(number, address="2001:db8::1"):
        headers = {"Authorization": f"Bearer wrong{number}", "X-Forwarded-For": address}
        return stranger.get("/v1/me", headers=headers).status_code

    def noting(tx, hashes):
        lookups.append(time.monotonic())
        return set()

    assert [guess(number) for number in range(3)] == [401] * 3
    with monkeypatch.context() as patched, ThreadPoolExecutor(20) as pool:
        patched.setattr(joining, "known_secrets", noting)
        patched.delattr(keys, "authenticate")
        patched.delattr(joining, "join")
        assert set(pool.map(guess, range(3, 43))) == {429}
        stranger.headers["X-Forwarded-For"] = "2001:db8::2"
        assert stranger.post("/v1/agent/join", json=JOIN).status_code == 429
    assert lookups[-1] - lookups[0] >= 0.049 * (len(lookups) - 1)
    assert guess(0, "2001:db8:0:1::1") == 401

    for secret, path, status in (
        (world.customer().key, "/v1/me", 200),
        (world.customer().key, "/openai/v1/models", 200),
        (world.nodes[0].credential, "/v1/agent/attempts/a/code", 404),
    ):
        answer = stranger.get(path, headers={"Authorization": f"Bearer {secret}"})
        assert answer.status_code == status
    assert stranger.post("/v1/agent/join", json=JOIN | {"token": token}).status_code == 204


def test_gateways_share_a_keys_count_through_redis(tmp_path):
    async def until_refused(limit):
        while True:  # Too slow to reach the limit alone.
            limit.count_without_waiting("key")
            await asyncio.sleep(0.05)

    with closing(Redis(tmp_path)) as redis:
        settings = Settings(redis_url=redis.url, rate_limit_per_second=30)
        other_api, gateway = RateLimit(settings), RateLimit(settings)

        async def both():
            async with asyncio.timeout(30):
                asking = asyncio.create_task(until_refused(gateway))
                while not asking.done():
                    with suppress(RateLimited):
                        await other_api.count("key")
                await asking

        with pytest.raises(RateLimited):
            asyncio.run(both())
