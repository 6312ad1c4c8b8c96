"""docker-compose.yml with no profile, used as an operator uses it."""

import pytest

from gardu.errors import ApiError
from tests.support import jobs
from tests.support.processes import eventually
from tests.testbeds import server_images
from tests.testbeds.commands import run
from tests.testbeds.deploy.checkout import Checkout
from tests.testbeds.installed import PATIENT, Installed

pytestmark = pytest.mark.timeout(1200)

SERVICES = ("api", "worker", "metering")
BUILD_NEXT = "services: {migrate: {build: {context: next, dockerfile: Dockerfile}}}"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


@pytest.fixture
def platform(checkout, tmp_path):
    checkout.configure(GARDU_METER_INTERVAL_SECONDS=1, **PATIENT)
    try:
        checkout.compose("up", "--build", "--wait")
        with Installed(tmp_path, "http://127.0.0.1:8470", checkout.admin) as platform:
            yield platform
    finally:
        checkout.remove()


def published(checkout):
    return {
        (name, port.get("host_ip"), int(port["published"]))
        for name, service in checkout.services().items()
        for port in service.get("ports", [])
    }


@pytest.mark.parametrize("password", ["POSTGRES_PASSWORD", "REDIS_PASSWORD"])
def test_it_refuses_to_start_without_a_password(checkout, password):
    checkout.configure(**{password: None})
    refused = checkout.compose("up", "--detach", check=False)
    assert refused.returncode != 0
    assert f"{password} is missing a value: set it in .env" in refused.stderr


def test_only_tls_is_published_beyond_loopback_unless_asked(checkout):
    assert published(checkout) == {("api", "127.0.0.1", 8470)}
    checkout.configure(COMPOSE_PROFILES="tls,agent", API_ADDRESS="10.0.0.1", API_PORT=81)
    assert published(checkout) == {
        ("api", "10.0.0.1", 81),
        ("proxy", None, 80),
        ("proxy", None, 443),
    }


def test_the_agent_asks_for_every_gpu_and_gets_no_password(checkout):
    checkout.configure(
        COMPOSE_PROFILES="tls,agent", POSTGRES_PASSWORD="hush", REDIS_PASSWORD="hush"
    )
    agent = checkout.services()["agent"]
    [devices] = agent["deploy"]["resources"]["reservations"]["devices"]
    assert devices == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert "hush" not in str(agent)


def test_a_job_is_billed_and_kept_through_an_upgrade_and_a_restore(checkout, platform):
    for service in SERVICES:
        shown = checkout.inside(service, "sh", "-c", "id -u; echo $GARDU_METER_INTERVAL_SECONDS")
        assert shown.split() == ["10001", "1"]
    packages = checkout.inside("api", "sh", "-c", "ls /opt/gardu/lib/*/site-packages").split()
    assert ("fastapi" in packages, "torch" in packages) == (True, False)
    assert "NOAUTH" in checkout.inside("redis", "env", "-u", "REDISCLI_AUTH", "redis-cli", "ping")
    platform.join("gpu-1")
    customer, job = platform.run_to_its_bill()
    assert "Traceback" not in checkout.compose("logs").stdout

    with platform.a_job_goes_on():
        server_images.write_next_release(checkout.folder / "next")
        (checkout.folder / "docker-compose.override.yml").write_text(BUILD_NEXT)
        steps = " ".join(checkout.compose("up", "--build", "--wait").stderr.split())
    # The old version has gone before the schema changes.
    before_migrating, _ = steps.split("gardu-migrate-1 Starting", 1)
    assert all(f"gardu-{name}-1 Recreated" in before_migrating for name in SERVICES)
    query = ["psql", "--username=gardu", "-Atc", "SELECT version_num FROM alembic_version"]
    assert checkout.inside("postgres", *query) == server_images.NEXT_REVISION

    # Gardu's own containers are new since the upgrade.
    checkout.compose("rm", "--stop", "--force", "--volumes", "postgres")
    checkout.compose("up", "--wait", "postgres")
    eventually(platform.answers, "the API")
    platform.assert_kept(customer, job)

    tar = "docker compose exec -T api tar -C /var/lib/gardu"
    checkout.admin("backup", "/var/lib/gardu/backup")
    run("sh", "-c", f"{tar} -c backup >backup.tar", cwd=checkout.folder)
    checkout.compose("down", "--volumes")
    checkout.compose("up", "--wait")
    run("sh", "-c", f"{tar} -x <backup.tar", cwd=checkout.folder)
    checkout.admin("restore", "/var/lib/gardu/backup")
    checkout.admin("take-over")
    # The journal went with the data volume.
    with pytest.raises(ApiError, match="on hold"):
        customer.me()
    checkout.admin("confirm", "--all")
    platform.assert_kept(customer, job)
    assert jobs.run(customer, "true")[0].state == "succeeded"
