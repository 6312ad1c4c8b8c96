"""Two of each process on PostgreSQL and Redis: watched, limited, backed up and partly killed."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis
from ruamel.yaml import YAML

from gardu_server.core.ids import hash_secret
from tests.support.jobs import await_log, log_of, run, wait_for_file
from tests.support.processes import PLAIN_HTTP, ROOT, eventually, gardu, program
from tests.support.stacks import CREDIT_IDR, Doubled, Embedded

RULES = ROOT / "deploy/prometheus/alerts.yaml"
GRAFANA_DASHBOARD = json.loads((ROOT / "deploy/grafana/gardu.json").read_text())
ALERTS = {rule["alert"]: rule for rule in YAML(typ="safe").load(RULES)["groups"][0]["rules"]}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, postgres):
    # With no SMTP server, the warning of a low balance would be printed among the log's lines.
    settings = {"rate_limit_per_second": 50, "low_balance_seconds": 0}
    with Doubled(tmp_path_factory.mktemp("doubled"), postgres, **settings) as made:
        yield made
        made.assert_sound()


def promtool(*arguments, **options):
    command = [program("promtool", "prometheus"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def total(stack, name, **labels):
    return sum(
        sample.value
        for service in stack.metrics_urls
        for family in text_string_to_metric_families(stack.scrape(service))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def test_jobs_run_once_and_the_metrics_agree_with_the_ledger(stack):
    client = stack.customer()
    jobs = [client.submit({"command": f"echo {n}", "nodes": 1 + n % 2}) for n in range(12)]
    jobs = [client.wait(job.id) for job in jobs]
    assert {(job.state, len(job.attempts)) for job in jobs} == {("succeeded", 1)}
    assert log_of(client, jobs[4]) == "4\n"
    cost_idr = sum(job.cost_idr for job in jobs)
    assert client.wallet().balance_idr == CREDIT_IDR - cost_idr
    eventually(lambda: total(stack, "gardu_job_moves_total", state="succeeded") == 12)
    assert total(stack, "gardu_ledger_posted_idr_total", kind="usage") == cost_idr
    assert total(stack, "gardu_http_requests_total", route="/v1/jobs", status="201") == 12
    assert total(stack, "gardu_gpus", gpu_type="cpu") == 2 * 4  # Each API gives the whole fleet.
    assert client.org_id not in stack.scrape("api")
    assert httpx.get(f"{stack.url}/metrics", **PLAIN_HTTP).status_code == 404


def test_the_rules_and_the_dashboard_are_valid_and_ask_only_for_what_exists(stack, tmp_path):
    queries = [
        target["expr"] for panel in GRAFANA_DASHBOARD["panels"] for target in panel["targets"]
    ]
    records = [
        {"record": f"panel{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(queries)
    ]
    (tmp_path / "board").write_text(json.dumps({"groups": [{"name": "a", "rules": records}]}))
    promtool("check", "rules", RULES, tmp_path / "board")
    promtool("check", "metrics", input=(scraped := stack.scrape("api")))
    asked = re.findall(r"gardu_\w+", " ".join(queries + [a["expr"] for a in ALERTS.values()]))
    offered = re.findall(r"# TYPE (\w+)", scraped)
    assert {name.removesuffix("_bucket") for name in asked} <= set(offered)


# For each alert, series of one value a minute: what is well, and then what is not.
SYMPTOMS = {
    "GarduProcessDown": {'up{job="gardu"}': ("1+0", "0+0")},
    "GarduDatabaseDown": {"gardu_database_up": ("1+0", "0+0")},
    "GarduDatabaseIsCopy": {"gardu_database_is_copy": ("0+0", "1+0")},
    "GarduRedisDown": {"gardu_redis_up": ("1+0", "0+0")},
    "GarduNoScheduler": {"gardu_scheduler_leader": ("1+0", "0+0")},
    "GarduLoopFailing": {"gardu_loop_success_timestamp_seconds": ("0+60", "0+0")},
    "GarduBackgroundFailures": {"gardu_background_failures_total": ("3+0", "0+1")},
    "GarduMeteringLate": {"gardu_metering_lag_seconds": ("1+0", "0+60")},
    "GarduApiErrors": {
        'gardu_http_requests_total{status="200"}': ("0+100", "0+100"),
        'gardu_http_requests_total{status="503"}': ("0+1", "0+5"),
    },
    "GarduApiSlow": {
        'gardu_http_request_seconds_bucket{route="/v1/jobs",le="1.0"}': ("0+99", "0+50"),
        'gardu_http_request_seconds_bucket{route="/v1/jobs",le="2.5"}': ("0+100", "0+100"),
        'gardu_http_request_seconds_bucket{route="/v1/jobs",le="+Inf"}': ("0+100", "0+100"),
    },
    "GarduNodesLost": {'gardu_nodes{state="lost"}': ("0+0", "1+0")},
    "GarduNodesFaulty": {"gardu_nodes_faulty": ("0+0", "1+0")},
    "GarduPlatformFaults": {'gardu_attempts_ended_total{blame="platform"}': ("9+0", "0+1")},
    "GarduRefundsWaiting": {"gardu_refunds_pending": ("0+0", "1+0")},
}


def test_each_alert_fires_on_its_symptom_and_not_without(tmp_path):
    def case(alert, is_ill):
        firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
        expected = [{"labels": "{}", "value": 1}] * is_ill
        series = SYMPTOMS[alert].items()
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": f"{v[is_ill]}x300"} for name, v in series],
            "promql_expr_test": [{"expr": firing, "eval_time": "5h", "exp_samples": expected}],
        }

    for alert, rule in ALERTS.items():
        # Alone in its file, or every rule would be evaluated for every case.
        rules = tmp_path / f"{alert}.rules"
        rules.write_text(json.dumps({"groups": [{"name": alert, "rules": [rule]}]}))
        cases = {"rule_files": [str(rules)], "tests": [case(alert, False), case(alert, True)]}
        (tmp_path / f"{alert}.cases").write_text(json.dumps(cases))
    promtool("test", "rules", *tmp_path.glob("*.cases"))


def test_every_log_line_is_json_that_ties_a_request_to_its_job_and_holds_no_secret(stack):
    client = stack.customer()
    client.set_secret("TOKEN", "the-customers-secret")
    link = gardu("admin", "sign-in-link", "ops@example.com", "--admin", **stack.env).stdout.strip()
    headers = {"Authorization": f"Bearer {client.key}", "X-Request-Id": "from-the-proxy"}
    with httpx.Client(base_url=stack.url, headers=headers, **PLAIN_HTTP) as http:
        answer = http.post("/v1/jobs", json={"command": "true", "secrets": ["TOKEN"]})
        assert http.get(link).status_code == 303
    assert answer.headers["X-Request-Id"] == "from-the-proxy"
    job = client.wait(answer.json()["id"])

    def of_the_job():
        text = "".join(service.log_file.read_text() for service in stack.services.values())
        for secret in (client.key, stack.admin_key, "customers-secret", link.split("/")[-1]):
            assert secret not in text
        lines = [json.loads(line) for line in text.splitlines()]
        moves = {n["state"]: n for n in lines if n.get("job_id") == job.id and "state" in n}
        return len(moves) == 5 and moves

    assert eventually(of_the_job)["queued"]["request_id"] == "from-the-proxy"


def test_both_apis_count_against_one_rate_and_the_client_waits_it_out(stack):
    client = stack.customer()
    with Redis.from_url(stack.redis.url) as redis:
        pattern = f"gardu:rate*{hash_secret(client.key)}*"
        [counter] = eventually(lambda: client.me() and redis.keys(pattern), "a count")
        redis.set(counter, 50, ex=600)  # As if the second were long, so that no timing matters.
        for url in stack.api_urls:
            headers = {"Authorization": f"Bearer {client.key}"}
            refused = httpx.get(f"{url}/v1/me", headers=headers, **PLAIN_HTTP)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert stack.customer().me().role == "owner"
        with ThreadPoolExecutor() as pool:
            submitted = pool.submit(client.submit, {"command": "true"})
            eventually(lambda: int(redis.get(counter)) > 52, "the client's refusal")
            redis.delete(counter)
    assert [job.id for job in client.jobs()] == [submitted.result().id]


def test_a_backup_of_a_busy_system_restores_with_its_ledger_whole(stack, tmp_path):
    client, enough = stack.customer(), Event()
    client.set_secret("WORD", "kept")
    done, _ = run(client, "echo model > $GARDU_OUTPUT_DIR/model")
    command = f"echo up; [ $GARDU_ATTEMPT = 2 ] || {wait_for_file(tmp_path / 'end')}"
    running = client.submit({"command": command})
    await_log(client, running, "up")

    def keep_busy():
        while not enough.is_set():
            run(client, "echo $RANDOM | tee $GARDU_OUTPUT_DIR/number")

    with ThreadPoolExecutor() as pool:
        busy = [pool.submit(keep_busy) for _ in range(2)]
        made = gardu("admin", "backup", tmp_path / "backup", **stack.env)
        enough.set()
    assert (made.returncode, [work.result() for work in busy]) == (0, [None, None]), made.stderr
    (tmp_path / "end").touch()

    restored = gardu("admin", "restore", tmp_path / "backup", "--data-dir", tmp_path / "data")
    assert (restored.returncode, "all add up" in restored.stdout) == (0, True), restored.stderr
    with Embedded(tmp_path, nodes=1, node_dead_seconds=8) as again:
        client = again.client(client.key)
        assert client.job(done.id) == done
        assert [file.read_text() for file in client.download(done.id, tmp_path)] == ["model\n"]
        assert run(client, "test $WORD = kept", secrets=["WORD"])[0].state == "succeeded"
        first, second = client.wait(running.id).attempts
        assert (first.reason.code, first.refunded_idr) == ("node_lost", first.cost_idr)
        assert second.reason is None
        again.assert_sound()


def test_another_worker_leads_when_the_leader_dies_and_one_of_each_is_enough(stack):
    leader = eventually(stack.leader)
    for name in (leader, "metering"):
        stack.services[name].kill()
        del stack.metrics_urls[name]
    client = stack.customer()
    job, _ = run(client, "sleep 1")
    assert (job.state, stack.leader() not in (None, leader)) == ("succeeded", True)
    assert client.wallet().balance_idr == CREDIT_IDR - job.cost_idr
    for url in stack.metrics_urls.values():
        assert httpx.get(f"{url}/healthz", **PLAIN_HTTP).text == "ok\n"
