"""The `tls` and `agent` profiles with two APIs: real Caddy, and a real certificate of its own."""

import os
from contextlib import ExitStack

import httpx
import pytest

from tests.support import endpoints, jobs
from tests.support.processes import eventually
from tests.testbeds import server_images
from tests.testbeds.commands import run
from tests.testbeds.deploy.checkout import Checkout
from tests.testbeds.installed import WAITER, Installed

pytestmark = pytest.mark.timeout(1200)

# Not `localhost`, which has a certificate of Caddy's own whatever the settings say.
DOMAIN = "gardu.example.com"
URL = f"https://{DOMAIN}"
NO_GPU = "services: {agent: {deploy: !reset null}}"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("checkout"))
    checkout.configure(COMPOSE_PROFILES="tls", DOMAIN=DOMAIN, CERTIFICATE="internal")
    checkout.configure(API_PORT="8470-8479")
    (checkout.folder / "docker-compose.override.yml").write_text(NO_GPU)
    yield checkout
    checkout.remove()


@pytest.fixture(scope="module")
def platform(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("platform")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {DOMAIN}\n")
    run("mount", "--bind", folder / "hosts", "/etc/hosts")  # Only the testbed sees it.
    with ExitStack() as undo:
        undo.callback(run, "umount", "/etc/hosts")
        checkout.compose("up", "--build", "--wait", "--scale=api=2")
        checkout.compose("cp", "proxy:/data/caddy/pki/authorities/local/root.crt", folder)
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SSL_CERT_FILE", str(folder / "root.crt"))
        platform = undo.enter_context(Installed(folder, URL, checkout.admin))
        platform.join("gpu-1")
        yield platform


def test_a_job_runs_on_an_agent_that_came_through_the_proxy(platform):
    platform.run_to_its_bill()


def test_a_followed_log_arrives_while_the_job_runs(platform):
    customer = platform.customer()
    job = customer.submit({"command": WAITER})
    log = customer.logs(job.id, follow=True)
    assert any("begun" in text for text in log)  # It cannot end before it is cancelled.
    customer.cancel(job.id)
    assert "saved" in "".join(log)


def test_a_word_arrives_before_the_next_is_written_and_leaving_stops_the_model(platform):
    customer = platform.customer()
    endpoints.deploy_echo(customer)
    with endpoints.openai_client(URL, customer.key, max_retries=5) as api:
        with endpoints.chat(api, stream=True, held=1, until="/never") as chunks:
            assert any(endpoints.text_of([chunk]) == "0 " for chunk in chunks)
        eventually(lambda: endpoints.engine_totals(api).get("cancelled"), "the cancellation")
    customer.endpoints.delete("echo")


def test_a_large_upload_passes(platform, tmp_path):
    (tmp_path / "weights").write_bytes(os.urandom(40 * 2**20))
    assert platform.customer().upload_code(tmp_path).size_bytes > 40 * 2**20


def test_one_connection_reaches_every_api(checkout, platform):
    apis = [container["ID"] for container in checkout.containers("api")]
    assert len(apis) == 2
    with httpx.Client(headers={"X-Request-Id": "from-one-client"}, timeout=60) as client:

        def both_have_answered():
            client.get(f"{URL}/v1/jobs")
            return all("from-one-client" in run("docker", "logs", api).stderr for api in apis)

        eventually(both_have_answered)


def test_the_api_knows_that_it_is_behind_tls(checkout, platform):
    moved = httpx.get(f"http://{DOMAIN}/v1/jobs", timeout=60)
    assert moved.headers["location"] == f"{URL}/v1/jobs"
    # The API builds this address from what the proxy tells it, if it trusts the proxy.
    assert httpx.get(f"{URL}/v1/jobs/", timeout=60).headers["location"] == f"{URL}/v1/jobs"
    assert checkout.admin("sign-in-link", "ops@example.com", "--admin").startswith(f"{URL}/link/")
    metrics = httpx.get(f"{URL}/metrics", timeout=60)
    assert (metrics.status_code, "strict-transport-security" in metrics.headers) == (404, True)


def test_the_agent_profile_runs_jobs_in_sandboxes(checkout, platform):
    platform.services.pop("gpu-1").stop()
    checkout.configure(COMPOSE_PROFILES="tls,agent", AGENT_EXTRAS="agent")
    checkout.configure(AGENT_BASE_IMAGE=server_images.STAND_INS["BASE_IMAGE"])
    checkout.configure(AGENT_TOKEN=platform.admin.create_join_token().token)
    checkout.compose("up", "--wait", "--no-deps", "agent")
    health = {(found["Service"], found["Health"]) for found in checkout.containers()}
    assert health == {(name, "healthy") for name in checkout.services() if name != "migrate"}

    checkout.compose("restart", "agent")  # With a token that is now spent.
    customer = platform.customer()
    looks = "id -u; test -e /var/lib/gardu-agent || echo apart; getent hosts proxy redis api"
    job = customer.wait(customer.submit({"command": f"{looks} || true"}).id)
    assert (job.state, job.attempts[-1].nodes) == ("succeeded", ["local"])
    words = jobs.log_of(customer, job).split()
    assert {"10002", "apart", "proxy"} <= {*words}
    assert {"redis", "api"}.isdisjoint(words)
