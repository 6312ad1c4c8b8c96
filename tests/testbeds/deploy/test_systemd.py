"""deploy/systemd under a real systemd, in a container that has Gardu in /opt/gardu."""

import secrets
from contextlib import closing, contextmanager

import pytest

from tests.support import jobs
from tests.support.processes import ROOT, eventually
from tests.support.servers import Redis
from tests.testbeds import server_images
from tests.testbeds.commands import HERE, run
from tests.testbeds.installed import PATIENT, WAITER, Installed

pytestmark = pytest.mark.timeout(600)

URL = "http://127.0.0.1:8470"
SERVERS = [f"gardu-server-{name}" for name in ("api", "worker", "metering")]


def on_machine(*command, **options):
    return run("docker", "exec", "--interactive", "machine", *command, **options)


def add_settings(name, **settings):
    lines = "".join(f"{variable}={value}\n" for variable, value in settings.items())
    on_machine("tee", "--append", f"/etc/gardu/{name}.env", input=lines)


def show(unit, fact):
    return on_machine("systemctl", "show", "--value", f"--property={fact}", unit).stdout.strip()


def has_joined(platform):
    """Fails as soon as the agent has ended, since systemd would restart it for ever."""
    facts = on_machine("systemctl", "show", "--property=ActiveState,NRestarts", "gardu-agent")
    assert sorted(facts.stdout.split()) == ["ActiveState=active", "NRestarts=0"]
    return platform.node_states().get("gpu-1") == "ready"


def journal():
    return on_machine("journalctl", "--lines=200", check=False).stdout


@contextmanager
def journal_in_errors():
    """What a module's fixture prints at its end is shown only with the last test's teardown."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:  # The latter is pytest's timeout.
        error.add_note(journal())
        raise


@pytest.fixture(autouse=True)
def journal_after_each_test(machine):
    yield
    print(journal())


@pytest.fixture(scope="module")
def machine():
    options = ["--name=machine", "--user=root", "--network=host", "--tmpfs=/run", "--tty"]
    options += ["--cap-add=SYS_ADMIN", "--security-opt=seccomp=unconfined"]
    options += ["--security-opt=apparmor=unconfined", f"--volume={ROOT}/deploy/systemd:/units:ro"]
    boot = ["sh", "-ec", (HERE / "deploy/boot.sh").read_text()]
    run("docker", "run", "--detach", *options, server_images.SERVER_IMAGE, *boot)
    try:
        state = ["systemctl", "is-system-running"]
        eventually(lambda: on_machine(*state, check=False).returncode == 0, "systemd")
        yield
    except AssertionError as error:
        error.add_note(run("docker", "logs", "machine").stdout)
        raise
    finally:
        run("docker", "rm", "--force", "machine")


@pytest.fixture(scope="module")
def platform(machine, postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("platform")
    with closing(Redis(folder)) as redis, journal_in_errors():
        add_settings(
            "server",
            GARDU_DATABASE_URL=f"'{postgres.new_database()}?sslmode=disable&application_name=a'",
            GARDU_REDIS_URL=redis.url,
            GARDU_ENCRYPTION_KEY=secrets.token_hex(32),
            **PATIENT,
        )
        on_machine("systemctl", "enable", "--now", *SERVERS)
        with Installed(folder, URL, lambda *a: on_machine("gardu-admin", *a).stdout) as platform:
            token = platform.admin.create_join_token().token
            options = "--name gpu-1 --slots 2"
            add_settings("agent", GARDU_URL=URL, GARDU_JOIN_TOKEN=token, AGENT_OPTIONS=options)
            on_machine("systemctl", "enable", "--now", "gardu-agent")
            eventually(lambda: has_joined(platform), "the node")
            yield platform


def test_systemd_finds_no_fault_in_the_units(machine):
    units = [file.name for file in (ROOT / "deploy/systemd").glob("*.service")]
    checked = on_machine("systemd-analyze", "verify", *units)
    assert (len(units), checked.stdout + checked.stderr) == (5, "")


def test_a_job_runs_to_its_bill_on_confined_servers(platform):
    platform.run_to_its_bill()
    for unit in SERVERS:
        assert (show(unit, "SubState"), show(unit, "NRestarts")) == ("running", "0")
        process = f"/proc/{show(unit, 'MainPID')}"
        status = on_machine("cat", f"{process}/status").stdout
        assert all(fact in status for fact in ("Uid:\t10001", "NoNewPrivs:\t1", "Seccomp:\t2"))
    assert "Traceback" not in on_machine("journalctl").stdout


def test_a_job_outlives_an_agent_that_crashes_and_a_restart_of_the_servers(platform):
    with platform.a_job_goes_on():
        on_machine("systemctl", "kill", "--kill-whom=main", "--signal=KILL", "gardu-agent")
        adopted = "until journalctl | grep -q 'adopted an attempt'; do sleep 0.5; done"
        on_machine("timeout", 180, "sh", "-c", adopted)
        migrated_at = show("gardu-server-migrate", "ExecMainExitTimestampMonotonic")
        on_machine("systemctl", "restart", *SERVERS)
        assert show("gardu-server-migrate", "ExecMainExitTimestampMonotonic") != migrated_at


def test_stopping_the_agent_gives_its_jobs_their_grace(platform):
    customer = platform.customer()
    job = customer.submit({"command": WAITER})
    jobs.await_log(customer, job, "begun")
    on_machine("systemctl", "stop", "gardu-agent")
    assert show("gardu-agent", "Result") == "success"
    jobs.await_log(customer, job, "saved")
