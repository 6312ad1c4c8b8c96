"""The clock starts on Friday 15 January 2027, at 10:00 WIB."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from sqlalchemy import update

from gardu import Client
from gardu.errors import ApiError
from gardu.messages import verbatim
from gardu_server.billing import account_status
from gardu_server.core.platform import Platform
from gardu_server.core.recovery import unconfirmed
from gardu_server.finance import emails
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs.schedules import firing, service
from gardu_server.jobs.schedules.models import Schedule
from tests.support.money import wib
from tests.support.processes import gardu
from tests.support.recovery import column, on_sqlite
from tests.support.smtp import Inbox

NIGHTLY = {"name": "nightly", "command": "x", "schedule": "0 2 * * *"}


@pytest.fixture
def customer(world):
    return world.customer()


def night(day):
    return wib(2027, 1, day, 2)


def fire_at(world, moment):
    world.now = moment.astimezone(UTC)
    firing.fire_due(world.platform)


def runs(customer, schedule_id):
    """Oldest first, each as its time and its reason's code, or else its outcome."""
    found = reversed(list(customer.client.schedules.runs(schedule_id)))
    return [(run.due_at, run.reason.code if run.reason else run.outcome) for run in found]


def cancel_jobs(customer):
    for job in customer.client.jobs(state="queued"):
        customer.cancel(job.id)


def client_of(customer, role):
    member = customer.client.add_member(role, role, email=f"{role}@example.com")
    key = customer.client.create_key("theirs", member_id=member.id).api_key
    return member.id, customer.world.keep(Client(customer.world.url, key))


def test_a_job_is_submitted_when_it_is_due_and_billed_like_any_other(world, customer):
    schedule_id = customer.submit(**NIGHTLY, max_runtime=3600, env={"A": "1"})
    fire_at(world, night(16) - timedelta(seconds=1))
    assert list(customer.client.jobs()) == []
    world.admin.put("/v1/admin/gpu-types/cpu/price", json={"price_idr_per_gpu_hour": 36_000})
    for _ in range(2):
        fire_at(world, night(16))
    [job] = customer.client.jobs()
    assert (job.name, job.env, job.schedule) == ("nightly", {"A": "1"}, None)
    assert job.schedule_id == schedule_id
    world.settle()
    world.run_for(10)
    world.finish(job.id)
    schedule = customer.client.schedules.get(schedule_id)
    assert (schedule.last_run.job_id, schedule.last_run.job_state) == (job.id, "succeeded")
    assert (schedule.next_run_at, schedule.estimate.price_idr_per_hour) == (night(17), 36_000)
    assert customer.job(job.id).cost_idr == 100
    world.assert_sound()


@on_sqlite
def test_a_scheduled_recipe_runs_as_it_would_if_submitted(world, customer):
    recipe = {"name": "pretrain", "model": "debug", "layout": {"tp": 2}}
    spec = {"recipe": recipe, "exclusive": True, "memory": "1GB", "max_cost_idr": "1,5jt"}
    plain = customer.client.submit(spec)
    assert customer.client.submit(spec | {"schedule": "0 2 * * *"}).recipe == plain.recipe
    fire_at(world, night(16))
    first, second = column(world, "jobs.spec")
    assert first == second


@on_sqlite
def test_a_program_that_knows_only_jobs_can_make_read_and_end_a_schedule(world, customer):
    http, key = customer.http, {"Idempotency-Key": "once"}
    made = http.post("/v1/jobs", json=NIGHTLY, headers=key)
    job = made.json()
    assert (made.status_code, job["state"], job["schedule"]) == (201, "queued", "0 2 * * *")
    assert "2027-01-16 02:00 WIB" in job["reason"]["message"]
    assert http.post("/v1/jobs", json=NIGHTLY, headers=key).json() == job
    assert http.get(f"/v1/jobs/{job['id']}").json() == job
    assert "that is a schedule" in http.get(f"/v1/jobs/{job['id']}/logs").json()["detail"]
    stranger = world.customer().http
    assert stranger.get(f"/v1/jobs/{job['id']}").status_code == 404
    assert stranger.post(f"/v1/jobs/{job['id']}/cancel").status_code == 404
    for _ in range(2):
        assert http.post(f"/v1/jobs/{job['id']}/cancel").json()["state"] == "cancelled"
    assert http.post(f"/v1/schedules/{job['id']}/resume").status_code == 409
    fire_at(world, night(16))
    assert list(customer.client.jobs()) == list(customer.client.schedules) == []


@on_sqlite
def test_a_schedule_that_could_not_run_today_is_refused(world, customer):
    assert customer.http.post("/v1/jobs", json=NIGHTLY | {"nodes": 99}).status_code == 422
    assert world.customer(0).http.post("/v1/jobs", json=NIGHTLY).status_code == 402
    assert column(world, "schedules.id") == []


@on_sqlite
def test_the_same_name_replaces_it_and_keeps_a_run_that_is_due(world, customer):
    schedule_id = customer.submit(**NIGHTLY)
    world.now = night(16)
    assert customer.submit(**NIGHTLY | {"command": "y", "schedule": "0 3 * * *"}) == schedule_id
    fire_at(world, night(16))
    assert [job.command for job in customer.client.jobs()] == ["y"]
    assert customer.client.schedules.get(schedule_id).next_run_at == wib(2027, 1, 16, 3)
    customer.submit(schedule="@daily")
    with pytest.raises(ApiError, match="a name of its own"):
        customer.submit(schedule="@daily", command="another")


@on_sqlite
def test_a_server_whose_clock_is_behind_does_not_bring_a_run_back(world, customer):
    schedule_id = customer.submit(**NIGHTLY)
    fire_at(world, night(16))
    world.now -= timedelta(seconds=2)
    customer.submit(**NIGHTLY)
    assert customer.client.schedules.get(schedule_id).next_run_at == night(17)


@on_sqlite
def test_a_run_is_skipped_while_the_last_is_unfinished(world, customer):
    customer.client.webhooks.create("https://example.com/a", events=["schedule.*"])
    schedule_id = customer.submit(**NIGHTLY)
    fire_at(world, night(16))
    fire_at(world, night(17))
    cancel_jobs(customer)
    fire_at(world, night(18))
    assert runs(customer, schedule_id) == [
        (night(16), "submitted"),
        (night(17), "overlap"),
        (night(18), "submitted"),
    ]
    [event] = column(world, "deliveries.payload")
    assert (event["type"], event["data"]["at"]) == ("schedule.skipped", "2027-01-16T19:00:00Z")


@pytest.mark.parametrize(
    ("back_at", "expected"),
    [
        pytest.param(wib(2027, 1, 16, 9), [(night(16), "submitted")], id="one-missed"),
        pytest.param(
            wib(2027, 1, 25, 9), [(night(16), "submitted"), (night(17), "merged")], id="ten-missed"
        ),
    ],
)
@on_sqlite
def test_after_an_outage_one_job_stands_for_all_that_were_due(world, customer, back_at, expected):
    schedule_id = customer.submit(**NIGHTLY)
    for node in world.nodes:  # They may come back later than the server.
        node.is_silent = True
    world.run_for(60)
    assert column(world, "nodes.state") == ["lost", "lost"]
    for _ in range(2):
        fire_at(world, back_at)
    assert runs(customer, schedule_id) == expected
    assert len(list(customer.client.jobs())) == 1
    assert customer.client.schedules.get(schedule_id).next_run_at == night(back_at.day + 1)


@on_sqlite
def test_a_run_that_an_outage_made_late_waits_for_the_last(world, customer):
    schedule_id = customer.submit(**NIGHTLY)
    fire_at(world, night(16))
    fire_at(world, wib(2027, 1, 17, 9))
    assert len(runs(customer, schedule_id)) == 1
    cancel_jobs(customer)
    firing.fire_due(world.platform)
    assert runs(customer, schedule_id) == [(night(16), "submitted"), (night(17), "submitted")]


def test_a_worker_that_dies_before_its_commit_leaves_the_run_due(world, customer):
    def die_at_the_end(tx):
        firing.fire(tx, schedule_id)
        tx.flush()
        raise SystemExit

    schedule_id = customer.submit(**NIGHTLY)
    world.now = night(16)
    with pytest.raises(SystemExit):
        world.write(die_at_the_end)
    assert column(world, "jobs.id") == runs(customer, schedule_id) == []
    firing.fire_due(world.platform)
    assert len(column(world, "jobs.id")) == len(runs(customer, schedule_id)) == 1


def test_two_workers_that_both_find_a_run_due_submit_it_once(world, customer, monkeypatch):
    ids = [customer.submit(**NIGHTLY | {"name": f"nightly-{n}"}) for n in range(5)]
    barrier, get_locked, failures = Barrier(2), firing.get_locked, []

    def lock_at_the_same_moment(*arguments):
        barrier.wait(120)
        return get_locked(*arguments)

    world.now = night(16)
    if world.platform.settings.database_url:  # SQLite's writers take turns from the start.
        monkeypatch.setattr(firing, "get_locked", lock_at_the_same_moment)
    monkeypatch.setattr("gardu_server.core.loop.log.exception", lambda *a, **k: failures.append(k))
    second = Platform(world.platform.settings, world.platform.clock)
    with closing(second), ThreadPoolExecutor(2) as threads:
        list(threads.map(firing.fire_due, [world.platform, second]))
    assert sorted(column(world, "jobs.schedule_id")) == ids
    assert (column(world, "schedule_runs.outcome"), failures) == (["submitted"] * 5, [])


@on_sqlite
def test_a_pause_drops_its_times_and_every_change_is_audited(world, customer):
    schedule_id, schedules = customer.submit(**NIGHTLY), customer.client.schedules
    for _ in range(2):
        assert schedules.pause(schedule_id).next_run_at is None
    fire_at(world, night(17))
    assert schedules.resume(schedule_id).next_run_at == night(18)
    schedules.pause(schedule_id)
    customer.submit(**NIGHTLY)
    fire_at(world, night(18))
    schedules.delete(schedule_id)
    assert [job.state for job in customer.client.jobs()] == ["queued"]
    assert [e.action for e in customer.client.audit_log() if e.subject == schedule_id] == [
        f"schedule.{change}"
        for change in ("deleted", "replaced", "paused", "resumed", "paused", "created")
    ]


@on_sqlite
def test_the_time_zone_is_the_operators_until_an_owner_sets_it(world, customer):
    schedule_id, schedules = customer.submit(**NIGHTLY), customer.client.schedules
    other = world.customer()
    for typed, name, day_and_hour in [
        ("WITA", "Asia/Makassar", (15, 18)),
        (" wit ", "Asia/Jayapura", (15, 17)),
        ("WIB", "Asia/Jakarta", (15, 19)),
        ("america/new york", "America/New_York", (16, 7)),
    ]:
        assert schedules.set_time_zone(typed).time_zone == name
        expected = datetime(2027, 1, *day_and_hour, tzinfo=UTC)
        assert schedules.get(schedule_id).next_run_at == expected
    assert other.client.schedules.time_zone().time_zone == "Asia/Jakarta"
    for typed in ("Jakarta Raya", "GMT+7", "Etc/GMT+7", "Asia", "localtime"):
        with pytest.raises(ApiError, match="is not a time zone"):
            schedules.set_time_zone(typed)
    with pytest.raises(ApiError, match="role"):
        client_of(customer, "member")[1].schedules.set_time_zone("WIB")
    in_the_skipped_hour = customer.submit(schedule="* 2 * MAR SUN#2")
    assert schedules.get(in_the_skipped_hour).reason.code == "never_due"


def _raise_the_price(world, customer):
    price = {"price_idr_per_gpu_hour": 10**9}
    world.admin.put("/v1/admin/gpu-types/cpu/price", json=price).raise_for_status()


def _suspend(world, customer):
    world.write(account_status.set_suspension, SYSTEM, customer.org_id, verbatim("Abuse."))


def _outdate_the_spec(world, customer):
    world.write(lambda tx: tx.change(update(Schedule).values(spec=NIGHTLY | {"nodes": 0})))


def _hold_its_key(world, customer):
    world.write(unconfirmed.hold, customer.caller.actor, "key", customer.org_id)


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (_raise_the_price, "insufficient_funds"),
        (lambda world, customer: customer.set_quota(max_gpus=1), "quota_exceeded"),
        (_suspend, "suspended"),
        (lambda world, customer: customer.client.delete_secret("TOKEN"), "invalid"),
        (_outdate_the_spec, "invalid"),
        (_hold_its_key, "on_hold"),
    ],
)
@on_sqlite
def test_a_refused_run_is_recorded_and_notified(world, customer, spoil, code):
    customer.client.webhooks.create("https://example.com/a", events=["schedule.refused"])
    customer.client.set_secret("TOKEN", "hunter2")
    customer.submit(**NIGHTLY, gpus_per_node=2, secrets=["TOKEN"])
    spoil(world, customer)
    fire_at(world, night(16))
    assert column(world, "schedule_runs.reason_code", outcome="refused") == [code]
    assert [one["data"]["reason"]["code"] for one in column(world, "deliveries.payload")] == [code]
    assert len(column(world, "mails.id", type="schedule.refused")) == 1
    assert (column(world, "jobs.id"), column(world, "schedules.next_run_at")) == ([], [night(17)])


@on_sqlite
def test_refusals_are_mailed_once_a_day_and_runs_go_on_when_they_can(new_world):
    with Inbox().open() as inbox:
        world = new_world(**inbox.settings)
        customer = world.customer()
        _, member = client_of(customer, "member")
        made = member.submit(NIGHTLY | {"schedule": "0 2,3 * * *", "gpus_per_node": 2})
        customer.set_quota(max_gpus=1)
        for moment in night(16), wib(2027, 1, 16, 3), night(17):
            fire_at(world, moment)
        emails.send_due(world.platform)
        assert [(mail["To"], mail["Subject"]) for mail in inbox] == [
            ("member@example.com", "Jadwal nightly tidak dapat berjalan")
        ] * 2
        assert "16 Januari 2027, 02.00 WIB, dengan alasan quota_exceeded" in inbox[0].get_content()
    customer.set_quota()
    fire_at(world, wib(2027, 1, 17, 3))
    assert [code for _, code in runs(customer, made.id)] == ["quota_exceeded"] * 3 + ["submitted"]


@on_sqlite
def test_a_new_time_zone_neither_drops_nor_doubles_a_days_run(world, customer):
    nightly, schedules = customer.submit(**NIGHTLY), customer.client.schedules
    hourly = customer.submit(name="hourly", schedule="30 * * * *")
    fire_at(world, wib(2027, 1, 16, 1))
    schedules.set_time_zone("WIT")  # It is 03:00 there.
    firing.fire_due(world.platform)
    assert runs(customer, nightly) == [(wib(2027, 1, 16, 1), "submitted")]
    schedules.set_time_zone("WIB")
    assert schedules.get(nightly).next_run_at == night(17)
    assert schedules.get(hourly).next_run_at == world.now + timedelta(minutes=30)


@on_sqlite
def test_a_late_run_waits_only_until_the_next_time(world, customer):
    schedule_id = customer.submit(**NIGHTLY)
    for moment in night(16), wib(2027, 1, 17, 9), night(18):
        fire_at(world, moment)
    assert runs(customer, schedule_id)[1:] == [(night(17), "overlap"), (night(18), "merged")]


def test_a_schedule_that_is_made_anew_does_not_overlap_the_deleted_ones_job(world, customer):
    deleted = customer.submit(**NIGHTLY)
    fire_at(world, night(16))
    customer.client.schedules.delete(deleted)
    schedule_id = customer.submit(**NIGHTLY)
    fire_at(world, night(17))
    assert runs(customer, schedule_id) == [(night(17), "overlap")]


@on_sqlite
def test_resuming_with_a_new_key_loses_no_run(world, customer):
    key = customer.client.create_key("old")
    schedule_id = world.keep(Client(world.url, key.api_key)).submit(NIGHTLY).id
    customer.client.revoke_key(key.id)
    customer.client.schedules.resume(schedule_id)
    fire_at(world, night(16))
    assert runs(customer, schedule_id) == [(night(16), "submitted")]


@pytest.mark.parametrize("change", ["remove", "demote"])
@on_sqlite
def test_it_stops_with_its_members_right_to_run_jobs(world, customer, change):
    member_id, member = client_of(customer, "member")
    schedule_id = member.submit(NIGHTLY).id
    if change == "remove":
        customer.client.remove_member(member_id)
    else:
        customer.client.set_role(member_id, "viewer")
    fire_at(world, night(16))
    fire_at(world, night(17))
    assert runs(customer, schedule_id) == [(night(16), "member_not_allowed")]
    assert column(world, "mails.member_id", type="schedule.refused") == [None]  # To the owners.
    customer.client.schedules.resume(schedule_id)
    fire_at(world, night(18))
    assert [job.member_id for job in customer.client.jobs()] == [customer.caller.member_id]


@on_sqlite
def test_it_stops_when_the_key_that_saved_it_is_revoked(world, customer):
    key = customer.client.create_key("leaked")
    schedule_id = world.keep(Client(world.url, key.api_key)).submit(NIGHTLY).id
    customer.client.revoke_key(key.id)
    fire_at(world, night(16))
    fire_at(world, night(17))
    assert runs(customer, schedule_id) == [(night(16), "key_revoked")]
    customer.client.schedules.resume(schedule_id)
    fire_at(world, night(18))
    assert len(list(customer.client.jobs())) == 1


@on_sqlite
def test_only_an_owner_changes_another_members_schedule(customer):
    schedule_id = customer.submit(**NIGHTLY)
    _, member = client_of(customer, "member")
    schedules = member.schedules
    assert [one.id for one in schedules] == [schedule_id]
    for change in (schedules.pause, schedules.resume, schedules.delete, member.cancel):
        with pytest.raises(ApiError, match="role"):
            change(schedule_id)
    with pytest.raises(ApiError, match="role"):
        member.submit(NIGHTLY)


def test_its_code_stays_until_it_is_deleted(customer, tmp_path):
    (tmp_path / "train.py").write_text("")
    code_id = customer.client.upload_code(tmp_path).id
    schedule_id = customer.submit(**NIGHTLY, code=code_id)
    customer.client.schedules.pause(schedule_id)
    assert customer.http.delete(f"/v1/code/{code_id}").json()["code"] == "in_use"
    customer.client.schedules.delete(schedule_id)
    assert customer.http.delete(f"/v1/code/{code_id}").status_code == 200


def test_schedules_and_their_history_are_limited(world, customer, monkeypatch):
    monkeypatch.setattr(service, "MAX_SCHEDULES", 1)
    monkeypatch.setattr(firing, "KEPT_RUNS", 2)
    schedule_id = customer.submit(**NIGHTLY)
    with pytest.raises(ApiError, match="may have 1 schedules"):
        customer.submit(**NIGHTLY | {"name": "another"})
    customer.submit(**NIGHTLY)
    for day in (16, 17, 18):
        fire_at(world, night(day))
    assert [due_at for due_at, _ in runs(customer, schedule_id)] == [night(17), night(18)]
    customer.client.schedules.delete(schedule_id)
    assert customer.submit(**NIGHTLY) != schedule_id


@on_sqlite
def test_the_commands(world, customer, tmp_path):
    def run(*arguments):
        return gardu(*arguments, cwd=tmp_path, GARDU_URL=world.url, GARDU_API_KEY=customer.key)

    (tmp_path / "job.yaml").write_text("name: nightly\ncommand: x\nschedule: 0  2 * * *\n")
    dry = gardu("run", "job.yaml", "--dry-run", "--json", cwd=tmp_path)
    assert json.loads(dry.stdout)["schedule"] == "0 2 * * *"
    made = run("run", "job.yaml", "--max-cost", "50rb")
    assert made.stderr.splitlines() == [
        "Created the schedule nightly: 0 2 * * * (At 02:00 every day), in Asia/Jakarta",
        "Next run: 2027-01-16 02:00 WIB",
        "Each run: 1 × cpu at Rp74.000 an hour, at most Rp50.000",
    ]
    fire_at(world, night(16))
    fire_at(world, night(17))
    shown = run("show", made.stdout.strip()).stdout
    [job] = customer.client.jobs()
    assert f"The last run, {job.id}, had not ended." in shown
    assert f"2027-01-16 02:00 WIB  queued   {job.id}" in shown
    again = run("run", "job.yaml", "--schedule", "@hourly")
    assert (again.stdout, again.stderr[:8]) == (made.stdout, "Replaced")
    assert len(json.loads(run("schedule", "runs", "nightly", "--json").stdout)) == 2
    unknown = run("schedule", "pause", "daily")
    assert (unknown.returncode, "no schedule is named 'daily'" in unknown.stderr) == (4, True)
