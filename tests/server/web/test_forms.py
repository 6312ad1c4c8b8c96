"""Forms, sent as a browser would send them."""

import json
import re
import shlex
from datetime import UTC, datetime

from gardu_server.jobs import logs
from tests.server.storage.test_allowances import archive, run, stored, upload, wait
from tests.support.dashboard import operators_link, signed_in
from tests.support.recovery import on_sqlite


@on_sqlite
def test_rupiah_as_typed_and_what_was_typed_after_an_error(browser, customer):
    for typed in ("1,5jt", "Rp1.500.000"):
        assert "Top-up of Rp1.500.000" in browser.send("/billing", "top_up", amount_idr=typed).text
    wrong = browser.send("/billing/budgets", "new", amount_idr="1,5M", hard_stop="true")
    assert (wrong.status, "M is miliar in Indonesian" in wrong.text) == (422, True)
    assert (wrong.form("new")["amount_idr"], wrong.form("new")["hard_stop"]) == ("1,5M", "true")
    assert [found["name"] for _, found in wrong.tags if "aria-invalid" in found] == ["amount_idr"]
    assert (
        "Rp0 of Rp1.500.000, then it stops" in browser.send(wrong, "new", amount_idr="1,5jt").text
    )


@on_sqlite
def test_a_job_from_the_form_is_the_one_that_its_code_shows(world, browser, customer):
    typed = {
        "name": 'it\'s "mine"',
        "command": "echo '$HOME'\r\nls",
        "max_cost_idr": "50rb",
        "env:pairs": "# rates\r\nexport LR='3e-4'\r\n\r\nV=3.10",
        "spec:yaml": "labels: {tim: no}\r\npriority: 5",
    }
    preview = browser.send("/new-job", "job", typed, _preview="1")
    assert "Rp74.000 an hour At most Rp50.000" in preview.text
    assert not list(customer.client.jobs())
    curl, python = (text for text, _ in preview.texts if text.startswith(("curl h", "from gardu")))
    done = browser.send(preview, "job")
    assert browser.send(preview, "job").path == done.path  # A double click.
    [job] = customer.client.jobs()
    assert (job.env, job.labels, job.command) == (
        {"LR": "3e-4", "V": "3.10"},
        {"tim": "no"},
        "echo '$HOME'\nls",
    )
    names = {}
    exec(python.partition("client =")[0], names)
    assert json.loads(shlex.split(curl)[-1]) == names["spec"]
    again = browser.send(f"/new-job?again={job.id}", "job")
    copies = customer.client.submit(names["spec"]), customer.job(again.path.split("/")[-1])
    keys = {"name", "command", "env", "labels", "max_cost_idr", "max_runtime", "priority"}
    assert [copy.model_dump(include=keys) for copy in copies] == [job.model_dump(include=keys)] * 2
    assert "Cancelled on request." in browser.send(again, "/cancel").text


@on_sqlite
def test_a_schedule_is_made_paused_resumed_and_deleted(browser, customer):
    spec = {"spec:yaml": "name: nightly\ncommand: x\nschedule: 0 2 * * *"}
    made = browser.send("/new-job?mode=yaml", "job", spec)
    assert "16 Jan 2027, 02:00 WIB" in made.text
    assert "16 Jan 2027, 01:00 WIB" in browser.send("/schedules", "zone", time_zone="wita").text
    assert "It was paused" in browser.send(made.path, "/pause").text
    assert "Active" in browser.send(made.path, "/resume").text
    assert "There are no schedules yet" in browser.send(made.path, "DELETE").text


@on_sqlite
def test_recipes_sweeps_and_bad_yaml(browser, customer):
    for mode in ("pretrain", "finetune", "batch-infer"):
        job_id = browser.send(f"/new-job?mode={mode}", "job").path.split("/")[-1]
        assert customer.job(job_id).recipe["name"] == mode
        assert browser.send(f"/new-job?again={job_id}", "job").path.startswith("/jobs/")
    sweep = browser.send(
        "/new-job?mode=yaml", "job", {"spec:yaml": "command: x\nsweep: {grid: {A: [1, 2]}}"}
    )
    assert (sweep.path[:8], "Queued 2" in sweep.text) == ("/sweeps/", True)
    wrong = browser.send("/new-job?mode=yaml", "job", {"spec:yaml": "\nname: a\n\tcommand: x"})
    assert "line 3" in wrong.text
    assert wrong.form("job")["spec:yaml"] == "\nname: a\n\tcommand: x"


def test_what_a_form_shows_can_be_saved_as_it_is(world, browser, customer):
    org = f"/admin/orgs/{customer.org_id}"
    pool = "name: a\nprovider: manual\ngpu_type: cpu\ngpus_per_node: 8"
    hook = browser.send("/webhooks", "new", url="https://example.com/a")
    assert "whsec_" in hook.text
    steps = [
        ("/endpoints", "new", {"name": "chat", "model": "debug"}),
        ("/endpoints/chat", "update", {}),
        (next(link for link in hook.links if link.startswith("/webhooks/")), "update", {}),
        ("/billing/profile", "profile", {"npwp": "01.312.166.0-091.000"}),
        ("/billing/profile", "profile", {}),
        ("/billing/budgets", "new", {"amount_idr": "5jt"}),
        ("/billing/budgets", "PUT /v1/budgets/", {}),
        ("/secrets", "new", {"_secret_name": "HF_TOKEN", "value": "hunter2"}),
        ("/volumes", "new", {"name": "Data"}),
        ("/volumes/data", "snapshot", {}),
        ("/volumes/data", "/restore", {}),
        ("/projects", "new", {"name": "riset"}),
        ("/members", "new", {"name": "nightly"}),
        ("/keys", "new", {"name": "laptop", "endpoint": "chat"}),
        (org, "terms", {"discount_percent": "12,5"}),
        (org, "terms", {}),
        (org, "offer", {"duration": "1 hari", "price_idr": "1jt"}),
        ("/reservations", "/book", {}),
        ("/admin/reservations", "/cancel", {}),
        (org, "top_up", {"amount_idr": "1jt"}),
        ("/admin/transfers", "/confirm", {}),
        ("/admin/documents", "/reissue", {"note": "NPWP"}),
        ("/admin/documents", "/credit-notes", {"note": "Outage", "price_idr": "100rb"}),
        (org, "suspend", {}),
        (org, "DELETE", {}),
        ("/admin/prices", "price", {"gpu_type": "cpu", "price_idr_per_gpu_hour:null": "9rb"}),
        (
            "/admin/prices",
            "cpu-price",
            {"price_idr_per_cpu_hour": "1rb", "price_idr_per_gib_hour": "0"},
        ),
        ("/admin/prices", "cpu-price", {}),
        ("/admin/prices", "DELETE /v1/admin/cpu-price", {}),
        ("/admin/quotas", customer.org_id, {"max_cpus": "8"}),
        ("/admin/prices", "tax", {"ppn_percent": "11"}),
        ("/admin/quotas", customer.org_id, {"max_gpu_hours_per_month": "1500,5"}),
        ("/admin/quotas", customer.org_id, {"max_storage_gb": "1,1250"}),
        ("/admin/quotas", customer.org_id, {}),
        ("/admin/pools", "new", {"spec:yaml": pool}),
        ("/admin/pools", "pool-a", {}),
        ("/admin/nodes/n0", "topology", {"leaf": "l1"}),
        ("/admin/nodes/n0", "/drain", {}),
        ("/admin/nodes/n0", "/resume", {}),
        ("/admin/fleet", "join", {}),
    ]
    for path, form, fields in steps:
        page = browser.send(path, form, fields)
        assert page.status == 200, (path, form, page.text)
    assert re.search(rf"gardu agent --url {world.url} .* --token \w+", page.text)
    assert customer.client.quota().max_gpu_hours_per_month == 1500.5
    assert "Differences: 0." in browser.send("/admin", "reconcile").text


@on_sqlite
def test_storage_is_shown_with_its_cost_and_can_be_deleted(world, browser, customer):
    upload(customer, archive(1))
    run(customer, {"a": b"x"}, mounted_bytes=52 * 10**9)
    assert "Checkpoints 52 GB 50 GB Rp3.000" in browser.get("/storage").text
    browser.send("/admin/quotas", f"free-{customer.org_id}", checkpoints_gb="51,5")
    assert "You store 52 GB, for Rp750 a month." in browser.get("/pricing").text
    wait(world, hours=15)
    for form in ("/outputs", "/checkpoints", "/v1/code/"):
        page = browser.send("/storage", form)
    assert set(stored(customer).values()) == {0}
    assert "Storage charges" in page.text


@on_sqlite
def test_a_time_is_typed_in_the_viewers_zone(browser, customer):
    fields = {"amount_idr": "1rb", "expires_at:time": "2027-03-01T09:00", "_zone": "Asia/Jayapura"}
    browser.send(f"/admin/orgs/{customer.org_id}", "credit", fields)
    [credit] = customer.http.get("/v1/wallet/expiring-credits").json()["items"]
    assert datetime.fromisoformat(credit["expires_at"]) == datetime(2027, 3, 1, tzinfo=UTC)


@on_sqlite
def test_a_form_needs_its_token_and_its_own_site(world, browser, customer):
    page = browser.get("/projects")
    theirs = signed_in(world, operators_link(world, customer)).get("/projects").form("new")["_csrf"]
    for token in ("", theirs):
        refused = browser.send(page, "new", name="riset", _csrf=token)
        assert (refused.status, refused.form("new")["name"]) == (403, "riset")
    token = {"X-CSRF-Token": page.form("new")["_csrf"]}
    for headers, status in ({}, 403), (token | {"Sec-Fetch-Site": "same-site"}, 403), (token, 201):
        assert (
            browser.http.post("/ui/v1/volumes", json={"name": "a"}, headers=headers).status_code
            == status
        )
    assert browser.http.get("/v1/wallet").status_code == 401  # The API itself takes no cookie.
    assert len(list(customer.client.projects())) == 1


@on_sqlite
def test_language_and_theme_are_kept(browser):
    page = browser.send(browser.send("/jobs", "appearance", lang="id"), "appearance", theme="dark")
    assert (page.path, page.tags[0][1]) == ("/jobs", {"lang": "id", "data-theme": "dark"})
    for away in ("https://example.com", "//example.com", "/\\example.com", "/\t/example.com"):
        assert browser.send("/jobs", "appearance", _next=away).path == "/"


def test_a_log_is_searched_across_its_pieces(world, browser, customer, monkeypatch):
    monkeypatch.setattr("gardu_server.jobs.logs._CHUNKS_PER_READ", 1)
    job_id = customer.start()
    node = next(node for node in world.nodes if node.process_of(job_id))
    pieces = [
        "a\nloss is N",
        "aN here, nan\nb\n",
        "x" * 5000 + " nan " + "y" * 5000,
        "\n10%\r\x1b[1m99% nan",
    ]
    for piece in pieces:
        node.print(job_id, piece)
    whole = customer.http.get(f"/v1/jobs/{job_id}/logs").content
    found = list(logs.search(world.platform, customer.caller, job_id, "NAN", 0))
    assert [whole[m.offset :].startswith(m.text) for m in found] == [True] * 3
    assert (found[0].text, len(found[1].text)) == (b"loss is NaN here, nan", 403)
    assert browser.get(f"/jobs/{job_id}/log?q=99%25").texts[-1][0] == "99% nan"


@on_sqlite
def test_only_a_limit_that_is_set_can_be_raised(browser, customer):
    assert "Ask for more" not in browser.get("/quota").text
    customer.set_quota(max_storage_gb=10)
    assert "Pending" in browser.send("/quota", "ask", value="20").text


@on_sqlite
def test_the_months_spend_is_more_than_gpu_time(world, browser, customer):
    org = f"/admin/orgs/{customer.org_id}"
    browser.send(org, "offer", duration="1h", price_idr="1jt")
    browser.send("/reservations", "/book")
    world.run_for(7200, 1800)
    assert "Spent this month Rp1.000.000" in browser.get("/").text


def test_a_jobs_page_shows_its_command_only_if_it_has_one(browser, customer):
    for spec, shown in (
        ({"command": ["a", "b"]}, True),
        ({"kind": "notebook", "command": None}, False),
    ):
        texts = [text for text, *_ in browser.get(f"/jobs/{customer.submit(**spec)}").texts]
        assert "null" not in texts
        assert any('"a"' in text for text in texts) == shown
