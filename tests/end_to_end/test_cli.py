import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from tests.support.processes import FAST_START, GARDU, ROOT, clean_env, eventually, free_port, gardu

EXAMPLES = ROOT / "examples"


@pytest.fixture
def login(embedded):
    return {"GARDU_URL": embedded.url, "GARDU_API_KEY": embedded.customer().key}


@pytest.fixture
def cli(login, tmp_path):
    return partial(gardu, cwd=tmp_path, **login)


def answer(result):
    assert result.returncode == 0, result
    return json.loads(result.stdout)


def outputs_of(cli, tmp_path, *run_arguments):
    job = answer(
        cli("run", "--json", "-e", f"PYTHONPATH={FAST_START['PYTHONPATH']}", *run_arguments)
    )
    files = answer(cli("download", job["id"], "out", "--json"))
    return {file.removeprefix("out/"): (tmp_path / file).read_text().strip() for file in files}


def test_a_script_is_short_for_a_torchrun_job(cli, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(
        "import os, sys\n"
        "path = '{GARDU_OUTPUT_DIR}/{RANK}-of-{WORLD_SIZE}'.format(**os.environ)\n"
        "with open(path, 'w') as file: print(*sys.argv[1:], file=file)\n"
    )
    arguments = "code/train.py", "--nodes", 1, "--gpus", 2, "--", "--steps", 150
    assert outputs_of(cli, tmp_path, *arguments) == {
        "0-of-2": "--steps 150",
        "1-of-2": "--steps 150",
    }


def test_the_inference_example_scores_each_input_once(cli, tmp_path):
    labels = outputs_of(cli, tmp_path, EXAMPLES / "inference/job.yaml")
    assert labels == {"1.label": "positive", "2.label": "negative", "3.label": "positive"}
    [job] = answer(cli("ps", "--json"))
    assert sorted(cli("logs", job["id"]).stdout.splitlines()) == [
        "[node 0] shard 0 of 2: 2 files",
        "[node 1] shard 1 of 2: 1 files",
    ]


def test_the_client_example_runs_the_batch_example(login):
    printed = subprocess.check_output(
        [sys.executable, EXAMPLES / "client.py"], env=clean_env(**login), text=True
    )
    assert "pi is about 3.14\nsucceeded for Rp" in printed


def test_run_prints_only_the_log_and_exits_with_the_jobs_status(cli, tmp_path):
    (tmp_path / "job.yaml").write_text("command: echo $A $B; exit 42\nenv: {A: 3.10}\n")
    result = cli("run", "job.yaml", "-e", "B=x=y")
    assert (result.returncode, result.stdout) == (42, "3.10 x=y\n")
    assert "at Rp74.000 a GPU-hour: Rp" in result.stderr


def test_detach_show_cancel_wallet_and_usage(cli, embedded, login, tmp_path):
    client = embedded.client(login["GARDU_API_KEY"])
    (tmp_path / "job.yaml").write_text("name: '[red]nap'\ncommand: sleep 600\n")
    submit = "run", "job.yaml", "--detach", "--idempotency-key", "k"
    job_id = answer(cli(*submit, "--json"))["id"]
    assert cli(*submit).stdout == f"{job_id}\n"
    assert "has saved no outputs yet" in cli("download", job_id).stderr
    eventually(lambda: client.job(job_id).cost_idr, "a charge")
    job = answer(cli("cancel", job_id, "--wait", "--json"))
    assert job == answer(cli("show", job_id, "--json"))
    assert "Cancelled on request." in cli("show", job_id).stdout
    assert cli("ps").stdout.splitlines()[1].split()[:3] == [job_id, "[red]nap", "cancelled"]
    assert answer(cli("wallet", "--json"))["balance_idr"] == 1_234_567 - job["cost_idr"]
    assert "Rp1.234.567" in cli("wallet", "--entries", 200).stdout
    assert cli("usage", "--group-by", "job").stdout.splitlines()[-1].split()[:2] == [
        "total",
        str(job["gpu_seconds"]),
    ]


def test_dry_run_needs_no_server(tmp_path):
    spec = answer(gardu("run", EXAMPLES / "ddp/job.yaml", "--dry-run", "--json", "--nodes", 4))
    assert (spec["nodes"], spec["max_runtime"], spec["max_cost_idr"]) == (4, 600, 50_000)


def test_an_ascii_locale_does_not_break_printing():
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    assert (
        "café"
        in gardu(
            "run", EXAMPLES / "ddp/job.yaml", "--dry-run", "--name", "café", **ascii_only
        ).stdout
    )


def test_each_kind_of_error_has_its_exit_code_and_no_traceback(cli, embedded, tmp_path):
    (tmp_path / "bad.yaml").write_text("command: x\ngpu_per_node: 2\n")
    (tmp_path / "good.yaml").write_text("command: x\n")
    results = [
        (cli("run", "bad.yaml"), 2, "bad.yaml: line 2: gpu_per_node: unknown key"),
        (cli("run", "missing.yaml"), 2, "cannot be read"),
        (cli("run", "good.yaml", "--nodes", 9), 2, "nodes: no region"),
        (gardu("ps"), 2, "gardu login"),
        (cli("ps", GARDU_API_KEY="wrong"), 3, "wrong or revoked"),
        (cli("admin", "nodes"), 3, "Only a platform admin"),
        (cli("show", "../wallet"), 4, ""),
        (cli("run", "good.yaml", GARDU_API_KEY=embedded.customer(1).key), 5, "has Rp1 available"),
        (cli("ps", GARDU_URL=f"http://127.0.0.1:{free_port()}"), 6, "cannot reach"),
    ]
    for result, exit_code, words in results:
        assert (result.returncode, result.stdout) == (exit_code, ""), result
        assert result.stderr.startswith("error: "), result
        assert words in result.stderr


def test_an_admin_sets_up_a_customer_who_logs_in(embedded, tmp_path):
    admin = partial(gardu, "admin", GARDU_URL=embedded.url, GARDU_API_KEY=embedded.admin_key)
    org = answer(admin("org", "create", "Lab", "--json"))
    assert "Balance: Rp1.500.000" in admin("credit", org["id"], "1,5jt").stdout
    assert "ambiguous" in admin("credit", org["id"], "2M").stderr
    admin("quota", org["id"], "--max-gpus", 4, "--max-queued-jobs", 2)
    admin("quota", org["id"], "--max-queued-jobs", "none", "--max-gpu-hours-per-month", "1,5")
    assert admin("nodes").stdout.count("ready") == 2

    user = partial(gardu, XDG_CONFIG_HOME=tmp_path)
    assert (
        "owner of Lab" in user("login", "--url", embedded.url + "/", "--key", org["api_key"]).stdout
    )
    assert (tmp_path / "gardu/login.json").stat().st_mode & 0o777 == 0o600
    assert list(answer(user("quota", "--json")).values())[:3] == [4, None, 1.5]
    member_id = user("member", "add", "reports", "viewer").stdout.strip()
    key = user("key", "create", "ci", "--member", member_id).stdout.strip()
    assert user("project", "create", "x", GARDU_API_KEY=key).returncode == 3
    assert "gardu login" in user("wallet", GARDU_URL="http://127.0.0.1:1").stderr


def test_a_transfer_shows_a_progress_bar_on_a_terminal(login, tmp_path):
    (tmp_path / "job.yaml").write_text("command: 'true'\n")
    screen, terminal = pty.openpty()
    env, shown = clean_env(**login, TERM="xterm"), b""
    with subprocess.Popen([*GARDU, "run", tmp_path / "job.yaml"], env=env, stderr=terminal):
        os.close(terminal)
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert b"Uploading" in shown


def test_the_client_commands_load_nothing_of_the_extras():
    script = "import sys, gardu.cli.tree as cli; cli.build(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {
        "celery",
        "fastapi",
        "psutil",
        "ruamel",
        "sqlalchemy",
        "structlog",
        "torch",
        "websockets",
    }
    assert heavy.isdisjoint(loaded)


def test_an_inline_command_runs_in_the_current_folder_with_its_volume_and_secret(
    cli, embedded, login, tmp_path
):
    client = embedded.client(login["GARDU_API_KEY"])
    client.volumes.create("data")
    client.set_secret("TOKEN", "rahasia besar")
    (tmp_path / "prep.sh").write_text('echo first; test -d "$GARDU_VOLUME_DATA" && echo ${#TOKEN}')
    ran = cli("run", "--volume", "data", "--secret", "TOKEN", "--", "sh", "prep.sh")
    assert (ran.returncode, ran.stdout.splitlines()[-2:]) == (0, ["first", "13"]), ran
    assert cli("logs", "prep", "--tail", 1, "--node", 0, "--follow").stdout == "13\n"
