"""Endpoints with real agents and OpenAI's own client, on the stand-in engine."""

import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.support.endpoints import (
    ECHO,
    HELLO,
    await_replicas,
    chat,
    deploy_echo,
    echo_spec,
    engine_of,
    engine_totals,
    openai_client,
    text_of,
)
from tests.support.processes import eventually, free_port, gardu
from tests.support.servers import balancer
from tests.support.stacks import PRICE_IDR, Separate


@pytest.fixture
def client(embedded):
    yield (client := embedded.customer())
    for model in client.endpoints.shared_models():
        embedded.admin.withdraw_model(model.name)
    for endpoint in list(client.endpoints.list()):
        client.endpoints.delete(endpoint.name)
    eventually(lambda: client.wallet().held_idr == 0, "the end of the bill")


@pytest.fixture
def api(client):
    with openai_client(client.url, client.key) as made:
        yield made


@contextmanager
def under_load(api, threads=6):
    """Yields what became of each stream: its replica, its text, and its error if any."""
    outcomes, enough = [], threading.Event()

    def ask():
        while not enough.is_set():
            chunks, error = [], None
            try:
                for chunk in chat(api, stream=True, max_tokens=4, pause=0.05):
                    chunks.append(chunk)
            except openai.APIError as caught:
                error = caught
            outcomes.append((chunks[0].id if chunks else None, text_of(chunks), error))

    with ThreadPoolExecutor(threads) as pool:
        asking = [pool.submit(ask) for _ in range(threads)]
        try:
            yield outcomes
        finally:
            enough.set()
        for done in asking:
            done.result()


def answered_by(outcomes):
    return {job_id for job_id, _, error in list(outcomes) if not error}


def test_one_command_deploys_and_the_bill_is_by_the_second(embedded, client, api, tmp_path):
    (tmp_path / "engine.py").write_bytes((ECHO / "engine.py").read_bytes())
    (tmp_path / "e.yaml").write_text("name: Echo\ncommand: exec python engine.py\n")
    login = {"GARDU_URL": embedded.url, "GARDU_API_KEY": client.key}
    made = gardu("deploy", tmp_path / "e.yaml", **login)
    assert (made.returncode, made.stdout.split()[2]) == (0, str(api.base_url)[:-1]), made.stderr
    assert [model.id for model in api.models.list()] == ["echo"]
    answer = chat(api)
    assert (answer.model, answer.choices[0].message.content) == ("echo", "0 1 2 ")
    assert [chunk.usage for chunk in chat(api, stream=True)] == [None] * 5
    *_, last = chat(api, stream=True, stream_options={"include_usage": True})
    assert (last.model, last.choices, last.usage) == ("echo", [], answer.usage)
    for status in (422, 500):
        with pytest.raises(openai.APIStatusError, match="as asked") as refusal:
            chat(api, status=status)
        assert refusal.value.status_code == {422: 400, 500: 502}[status]

    eventually(lambda: client.endpoints.figures("echo").requests == 5, "the figures")
    shown = json.loads(gardu("endpoint", "figures", "echo", "--json", **login).stdout)
    counts = [shown[name] for name in ("errors", "refused", "input_tokens", "output_tokens")]
    assert counts == [1, 1, 9, 9]
    assert min(shown["first_token_ms_median"], shown["output_tokens_per_s"]) > 0
    assert gardu("endpoint", "rm", "echo", **login).returncode == 0
    with pytest.raises(openai.NotFoundError):
        chat(api)
    job = client.wait(answer.id)
    assert (job.kind, job.state) == ("inference", "cancelled")
    assert job.cost_idr == job.gpu_seconds * PRICE_IDR // 3600 > 0
    search = ["grep", "-rlsF", "--devices=skip", "-e", HELLO[0]["content"], embedded.folder]
    assert subprocess.run(search, capture_output=True).stdout == b""
    assert subprocess.run([*search, "-e", job.id], capture_output=True).stdout != b""


def test_a_stream_arrives_as_it_is_made_and_ends_when_the_client_leaves(client, api, tmp_path):
    deploy_echo(client)
    with chat(api, stream=True, held=1, until=str(tmp_path / "never")) as chunks:
        assert text_of([next(chunks), next(chunks)]) == "0 "
    with pytest.raises(openai.APITimeoutError):
        chat(api.with_options(timeout=2), held=0, until=str(tmp_path / "never"))
    eventually(lambda: (t := engine_totals(api))["begun"] == t.get("cancelled"), "the cancels")


def test_killing_one_of_two_replicas_fails_no_request_that_had_not_begun(client, api, tmp_path):
    doomed, other = (replica.job_id for replica in deploy_echo(client, min_replicas=2).replicas)
    arrivals = tmp_path / "arrivals"
    held = {"stream": True, "until": str(tmp_path / "go"), "arrivals": str(arrivals)}
    begun = [chat(api, held=1, **held) for _ in range(2)]
    hosts = [next(chunks).id for chunks in begun]
    assert sorted(hosts) == [doomed, other]
    with ThreadPoolExecutor(4) as pool:
        unbegun = [pool.submit(lambda: text_of(chat(api, held=0, **held))) for _ in range(4)]
        # Asking the engines would itself be a request in flight, and tip the balance.
        eventually(lambda: len(arrivals.read_text().split()) == 6, "all six to arrive")
        assert arrivals.read_text().split().count(doomed) == 3
        with under_load(api) as outcomes:
            eventually(lambda: answered_by(outcomes) == {doomed, other}, "both to answer")
            os.kill(engine_of(client, doomed)[0], signal.SIGKILL)
            client.wait(doomed)
            (tmp_path / "go").touch()
            eventually(lambda: len(answered_by(outcomes)) == 3, "a replacement to answer")
        assert [answer.result() for answer in unbegun] == ["0 1 2 "] * 4
    assert {(host, bool(text)) for host, text, error in outcomes if error} <= {(doomed, True)}
    assert {text for _, text, error in outcomes if not error} == {"0 1 2 3 "}
    assert text_of(begun[hosts.index(other)]) == "0 1 2 "
    with pytest.raises(openai.APIError, match="broke off"):
        text_of(begun[hosts.index(doomed)])


def test_an_update_and_a_scale_down_drop_no_request(client, api, tmp_path):
    # With no grace period, only the wait for its requests keeps a retiring replica alive.
    spec = {"min_replicas": 2, "grace_period": 0}
    deploy_echo(client, **spec, env={"VERSION": "1"})
    slow = chat(api, stream=True, held=1, until=str(tmp_path / "go"))
    with under_load(api) as outcomes:
        client.endpoints.update(echo_spec(client, **spec, env={"VERSION": "2"}))
        eventually(lambda: len(answered_by(outcomes)) == 4, "the new replicas to answer")
        states = ["retiring", "ready", "ready"]
        eventually(lambda: [r.state for r in client.endpoints.get("echo").replicas] == states)
        (tmp_path / "go").touch()
        assert text_of(slow) == "0 1 2 "
        await_replicas(client, "echo", 2)
        client.endpoints.update(echo_spec(client, grace_period=0, env={"VERSION": "2"}))
        await_replicas(client, "echo", 1)
    assert {(text, error) for _, text, error in outcomes} == {("0 1 2 3 ", None)}
    assert chat(api).system_fingerprint == "2"


def test_a_replica_on_two_nodes_finishes_its_requests_before_either_stops(client, api, tmp_path):
    follow = f"trap 'touch {tmp_path}/stopped; exit 0' TERM; sleep 200 & wait"
    command = f'if [ "$NODE_RANK" = 0 ]; then exec python engine.py; else {follow}; fi'
    job_id = deploy_echo(client, nodes=2, command=command).newest_job_id
    slow = chat(api, stream=True, max_tokens=10, held=1, until=str(tmp_path / "go"))
    client.endpoints.delete("echo")
    eventually(lambda: client.job(job_id).state == "stopping", "the stop")
    time.sleep(1)  # Long enough for a stop that did not wait.
    assert not (tmp_path / "stopped").exists()
    (tmp_path / "go").touch()
    assert text_of(slow) == "0 1 2 3 4 5 6 7 8 9 "
    eventually(lambda: client.job(job_id).state == "cancelled", "the end")
    assert (tmp_path / "stopped").exists()


def test_it_scales_from_zero_with_a_bounded_queue_and_back(client, api, tmp_path):
    command = f"until [ -e {tmp_path}/boot ]; do sleep 0.05; done; exec python engine.py"
    scaling = {"min_replicas": 0, "max_replicas": 2, "target_in_flight": 1, "scale_down_delay": 1}
    assert deploy_echo(client, command=command, max_queued=6, **scaling).state == "idle"
    with ThreadPoolExecutor(7) as pool:
        asked = [pool.submit(chat, api, held=0, until=str(tmp_path / "go")) for _ in range(7)]
        [refused] = eventually(lambda: [found for found in asked if found.done()], "a refusal")
        assert refused.exception().code == "queue_full"
        assert refused.exception().response.headers["Retry-After"] == "1"
        (tmp_path / "boot").touch()
        await_replicas(client, "echo", 2)
        (tmp_path / "go").touch()
        assert sum(found.exception() is None for found in asked) == 6
    eventually(lambda: client.endpoints.get("echo").replicas == [], "no replica")
    assert client.endpoints.get("echo").state == "idle"


def test_a_port_that_is_not_the_jobs_own_gets_no_request(embedded, client, api):
    spec = {"command": "sleep 600", "port": embedded.port, "health_path": "healthz"}
    endpoint = client.endpoints.create({"name": "echo", "startup_timeout": 1} | spec)
    job_id = eventually(lambda: client.endpoints.get(endpoint.name).newest_job_id)
    reason = client.wait(job_id).reason
    assert (reason.code, "startup_timeout" in reason.message) == ("unhealthy", True)
    assert f"nothing listened on port {embedded.port}" in reason.message


def test_billed_tokens_are_the_engines_across_gateways_and_restarts(postgres, tmp_path):
    with Separate(tmp_path, postgres, nodes=1) as stack:
        seller, buyer = stack.customer(), stack.customer(1000)
        stack.admin.publish_model("chat", deploy_echo(seller).id, 150_001, 600_007)
        own, api = (openai_client(stack.url, who.key) for who in (seller, buyer))

        def billed():
            rows = list(buyer.endpoints.token_usage())
            return sum(row.input_tokens for row in rows), sum(row.output_tokens for row in rows)

        def made():
            totals = engine_totals(own)
            return totals["prompt_tokens"], totals["completion_tokens"]

        for count in range(1, 9):
            text_of(chat(api, "chat", stream=True, max_tokens=count))
            chat(api, "chat", max_tokens=count)
        gateway = stack.services["api"]
        last = chat(api, "chat", stream=True, held=1, until=str(tmp_path / "go"))
        gateway.process.terminate()
        eventually(lambda: not stack.is_ready(), "the gateway to begin its stop")
        (tmp_path / "go").touch()
        assert text_of(last) == "0 1 2 "
        gateway.process.wait()
        gateway.start()
        gateway.until(stack.is_ready, "the gateway")
        assert billed() == made() == (51, 75)
        cost_idr = (51 * 150_001 + 75 * 600_007) // 10**6
        assert sum(row.cost_micro_idr for row in buyer.endpoints.token_usage()) // 10**6 == cost_idr
        eventually(lambda: 1000 - cost_idr <= buyer.wallet().balance_idr < 1000, "the first entry")

        chat(api, "chat")
        gateway.kill()
        gateway.start()
        gateway.until(stack.is_ready, "the gateway")
        assert (made(), billed() in ((51, 75), (54, 78))) == ((54, 78), True)

        second = free_port()
        stack.spawn("second", "api", "--port", second)
        urls = [stack.url, f"http://127.0.0.1:{second}"]
        eventually(lambda: stack.is_ready(urls[1]), "the second gateway")
        with balancer(stack.port, second) as port:
            stack.join("far", url=f"http://127.0.0.1:{port}", slots=4)
            deploy_echo(seller, name="far", gpus_per_node=4)
            assert len({chat(openai_client(url, seller.key), "far").id for url in urls}) == 1
            stack.services["far"].stop()
        stack.assert_sound()
