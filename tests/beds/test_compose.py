"""docker-compose.yml, used as an operator uses it. Only the three images are stand-ins."""

import json
import secrets
import shutil

import pytest

from tests.beds.commands import run
from tests.support.processes import GARDU, ROOT, Service, clean_env
from tests.support.stacks import CREDIT_IDR, PRICE_IDR

# The first run also installs Debian.
pytestmark = pytest.mark.timeout(1200)

URL = "http://127.0.0.1:8470"
SERVICES = ("api", "worker", "metering")


class Checkout:
    """A copy of the working tree, so that a developer's own .env is neither read nor replaced."""

    def __init__(self, engine, folder):
        self.engine, self.folder = engine, folder
        listed = run(
            "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
        )
        for name in listed.stdout.split("\0"):
            if (ROOT / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)

    def configure(self, **changes):
        # PostgreSQL's has characters that would break a URL.
        settings = {"POSTGRES_PASSWORD": f"{secrets.token_hex()}/@%41:"}
        settings |= {"REDIS_PASSWORD": secrets.token_hex(), **changes}
        lines = "".join(f"{name}={value}\n" for name, value in settings.items() if value)
        (self.folder / ".env").write_text((ROOT / ".env.example").read_text() + lines)

    def compose(self, *arguments, **options):
        return self.engine.docker("compose", *arguments, cwd=self.folder, **options)

    def inside(self, service, *command):
        return self.compose("exec", "-T", service, *command).stdout.strip()

    def published(self):
        services = json.loads(self.compose("config", "--format=json").stdout)["services"]
        return [
            (name, port["host_ip"], int(port["published"]))
            for name, service in services.items()
            for port in service.get("ports", [])
        ]

    def gardu(self, key, *arguments, cwd=None):
        env = clean_env(GARDU_URL=URL, GARDU_API_KEY=key)
        return run(*self.engine.bed.on_network(*GARDU, *arguments), env=env, cwd=cwd).stdout

    def ask(self, key, *arguments, cwd=None):
        return json.loads(self.gardu(key, *arguments, "--json", cwd=cwd))


@pytest.fixture
def checkout(engine, tmp_path):
    return Checkout(engine, tmp_path / "checkout")


@pytest.fixture
def deployed(checkout, stand_ins):
    checkout.configure(**stand_ins, GARDU_METER_INTERVAL_SECONDS=1)
    try:
        checkout.compose("up", "--build", "--wait")
        yield checkout
    finally:
        print(checkout.compose("logs", check=False).stdout)
        checkout.compose("down", "--volumes")


@pytest.fixture
def admin_key(deployed):
    return json.loads(deployed.inside("api", "gardu", "admin", "bootstrap", "--json"))["api_key"]


@pytest.fixture
def agent(deployed, admin_key, tmp_path):
    token = deployed.ask(admin_key, "admin", "join-token")["token"]
    command = [*GARDU, "agent", "--url", URL, "--token", token, "--name", "gpu-1"]
    command += ["--data-dir", tmp_path / "agent", "--slots", 2, "--runtime", "process"]
    agent = Service(
        deployed.engine.bed.on_network(*command), tmp_path / "agent.log", env=clean_env()
    )
    yield agent
    agent.stop()


@pytest.mark.parametrize("password", ["POSTGRES_PASSWORD", "REDIS_PASSWORD"])
def test_it_refuses_to_start_without_a_password(checkout, password):
    checkout.configure(**{password: None})
    refused = checkout.compose("up", "--detach", check=False)
    assert refused.returncode != 0
    assert f"{password} is missing a value: set it in .env" in refused.stderr


def test_only_the_api_is_published_and_on_loopback_by_default(checkout):
    checkout.configure()
    assert checkout.published() == [("api", "127.0.0.1", 8470)]
    checkout.configure(API_ADDRESS="0.0.0.0", API_PORT=80)
    assert checkout.published() == [("api", "0.0.0.0", 80)]


def test_a_job_runs_to_its_bill_and_outlives_the_containers(deployed, admin_key, agent, tmp_path):
    for service in SERVICES:
        shown = deployed.inside(service, "sh", "-c", "id -u; echo $GARDU_METER_INTERVAL_SECONDS")
        assert shown.split() == ["10001", "1"]
    assert "torch" not in deployed.inside("api", "pip", "list")
    assert "NOAUTH" in deployed.inside("redis", "env", "-u", "REDISCLI_AUTH", "redis-cli", "ping")

    deployed.gardu(admin_key, "admin", "price", "cpu", PRICE_IDR)
    org = deployed.ask(admin_key, "admin", "org", "create", "Customer")
    deployed.gardu(admin_key, "admin", "credit", org["id"], CREDIT_IDR)
    agent.until(
        lambda: [node["state"] for node in deployed.ask(admin_key, "admin", "nodes")] == ["ready"],
        "the agent",
    )

    key, project = org["api_key"], tmp_path / "project"
    project.mkdir()
    (project / "work.sh").write_text("sleep 3; echo trained | tee $GARDU_OUTPUT_DIR/model.txt")
    (project / "job.yaml").write_text("command: sh work.sh\ngpus_per_node: 2\n")
    assert "trained" in deployed.gardu(key, "run", "job.yaml", cwd=project)
    [job] = deployed.ask(key, "ps")
    assert job["state"] == "succeeded"
    assert job["gpu_seconds"] >= 2 * 3
    assert job["cost_idr"] == job["gpu_seconds"] * PRICE_IDR // 3600
    assert job["refunded_idr"] == 0
    assert "Traceback" not in deployed.compose("logs").stdout

    deployed.compose("down")
    deployed.compose("up", "--wait")
    wallet = deployed.ask(key, "wallet")
    assert (wallet["balance_idr"], wallet["held_idr"]) == (CREDIT_IDR - job["cost_idr"], 0)
    deployed.gardu(key, "download", job["id"], cwd=project)
    assert [file.read_text() for file in project.rglob("model.txt")] == ["trained\n"]
    books = json.loads(deployed.inside("api", "gardu", "admin", "check-books", "--json"))
    assert (books["attempts"], books["differences"]) == (1, [])
