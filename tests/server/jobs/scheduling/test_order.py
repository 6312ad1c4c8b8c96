import pytest

from gardu_server.jobs.scheduling.policy.forecast import forecast
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Allowance
from tests.support.snapshots import DAY, HOUR, NOW, booked, hosts, job, outcome, run, snapshot

FULL = [run("a", {0: range(8)}, left=HOUR)]
HEAVY = {("heavy", "h200", False): 7.0}


def order(queue, **fields):
    return [waiting.job_id for waiting, _ in plan(snapshot(hosts(1), queue, FULL, **fields)).waits]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({"waited": 61}, {"waited": 60}, id="older"),
        pytest.param({"limit_s": 600}, {"limit_s": DAY, "waited": 60}, id="short-before-long"),
        pytest.param({"limit_s": HOUR}, {}, id="a-limit-before-none"),
        pytest.param({"gpus": 1}, {}, id="small-before-large"),
        pytest.param({}, {"org": "heavy", "waited": DAY, "limit_s": 60}, id="light-before-heavy"),
        pytest.param({"priority": 1, "limit_s": DAY}, {"limit_s": 60, "waited": 99}, id="priority"),
        pytest.param({"waited": 60}, {"org": "p", "priority": 999}, id="no-priority-over-others"),
        pytest.param({"waited": 4 * DAY}, {"limit_s": 60, "waited": DAY, "priority": 9}, id="aged"),
        pytest.param({}, {"is_spot": True, "waited": 9 * DAY}, id="on-demand-before-spot"),
    ],
)
def test_who_goes_first(first, second):
    queue = [job("second", **second), job("first", **first)]
    assert order(queue, recent_gpus=HEAVY) == ["first", "second"]


def test_of_two_heavy_users_the_lighter_goes_first():
    queue = [job(org, org=org) for org in "xy"]
    recent = {("x", "h200", False): 4.0, ("y", "h200", False): 3.0}
    assert order(queue, recent_gpus=recent) == ["y", "x"]


def test_an_aged_flood_does_not_go_before_a_light_tenants_share():
    flood = [job(f"f{n}", gpus=1, org="heavy", waited=9 * DAY, limit_s=60) for n in range(50)]
    light = [job(f"l{n}", gpus=1, limit_s=DAY) for n in range(5)]
    found = order(flood + light, recent_gpus=HEAVY)
    assert found[:4] == ["l0", "l1", "l2", "f0"]  # Three share eight GPUs.


HALF = [run("a", {0: range(8)}, left=HOUR)]
GANG = job("gang", 2, waited=DAY, limit_s=HOUR)


@pytest.mark.parametrize(
    ("limit_s", "expected"),
    [(HOUR, {1: [0]}), (HOUR + 1, "SET_ASIDE"), (UNKNOWN, "SET_ASIDE")],
)
def test_backfill_must_end_before_the_first_job_can_start(limit_s, expected):
    queue = [GANG, job("small", gpus=1, limit_s=limit_s)]
    assert outcome(hosts(2), queue, HALF) == {"gang": "CAPACITY", "small": expected}


def test_a_long_job_may_have_what_the_first_job_will_not_need():
    queue = [job("gang", 2, 6, waited=DAY), job("two", gpus=2), job("one", gpus=1, priority=-1)]
    assert outcome(hosts(2), queue, HALF)["two"] == {1: [6, 7]}
    assert outcome(hosts(2), queue, HALF)["one"] == "SET_ASIDE"


def test_once_gpus_stand_idle_for_a_job_nothing_overtakes_it():
    gang, rival = job("gang", 2, limit_s=DAY), job("rival", org="p", waited=DAY, limit_s=2 * HOUR)
    assert plan(snapshot(hosts(2), [gang], HALF)).promised == {"gang": 1}
    assert plan(snapshot(hosts(1), [job("next")], FULL)).promised == {}
    assert outcome(hosts(2), [gang._replace(promise_rank=1), rival], HALF)["rival"] == "SET_ASIDE"


def test_backfill_leaves_the_first_job_its_quota():
    busy = [run("a", {0: range(4)}, left=HOUR), run("b", {1: range(4)})]
    queue = [job("whole", waited=DAY), job("long", gpus=1), job("short", gpus=1, limit_s=HOUR)]
    found = outcome(hosts(2), queue, busy, {"o": Allowance(1, gpus=8, max_gpus=8)})
    assert (found["long"], found["short"]) == ("EARLIER_JOB", {0: [4]})


def test_each_fabric_keeps_gpus_for_its_own_first_job():
    fleet = hosts(2) + hosts(2, region="batam")
    busy = [*HALF, run("b", {2: range(8)}, left=HOUR)]
    gangs = [job(region, 2, region=region, waited=DAY) for region in ("jakarta", "batam")]
    assert outcome(fleet, [*gangs, job("long")], busy)["long"] == "SET_ASIDE"


@pytest.mark.parametrize(("age", "expected"), [(DAY, "SET_ASIDE"), (DAY + 1, {0: [1]})])
def test_gpus_are_kept_idle_behind_a_job_with_no_limit_but_not_for_good(age, expected):
    queue = [job("gang", 2, waited=HOUR), job("small", gpus=1)]
    assert outcome(hosts(2), queue, [run("a", {0: [0]}, age=age)])["small"] == expected


@pytest.mark.parametrize("held", [Allowance(0), Allowance(9, gpus=8, max_gpus=16)])
def test_a_job_held_by_its_own_wallet_or_quota_blocks_nobody(held):
    stuck = job("stuck", 2, waited=DAY, hold_idr=1, priority=9)
    queue = [stuck, job("own", gpus=1), job("other", gpus=1, org="p")]
    found = outcome(hosts(2), queue, HALF, {"o": held})
    assert (list(found["own"]), list(found["other"])) == ([1], [1])


@pytest.mark.parametrize(
    ("in_the_way", "hold_idr", "waits"),
    [
        pytest.param({"left": 59}, 0, True, id="it-would-outlast-the-job-in-the-way"),
        pytest.param({"left": 60}, 0, False, id="it-ends-in-time"),
        pytest.param({"age": HOUR}, 0, True, id="that-job-may-end-soon"),
        pytest.param({"age": 30 * DAY}, 0, False, id="that-job-may-never-end"),
        pytest.param({"left": 59}, 10, False, id="funds-are-lacking-too"),
    ],
)
def test_an_aged_job_is_not_kept_from_its_quota_by_smaller_ones(in_the_way, hold_idr, waits):
    large = job("large", waited=4 * DAY, hold_idr=hold_idr)
    queue = [large, job("own", gpus=1, limit_s=60), job("other", gpus=1, org="p")]
    busy = [run("a", {0: [0]}, org="o", **in_the_way)]
    found = outcome(hosts(2), queue, busy, {"o": Allowance(9, gpus=7, max_gpus=8)})
    assert (found["large"], list(found["other"])) == ("MAX_GPUS", [0])
    assert (found["own"] == "EARLIER_JOB") == waits


def test_a_job_is_promised_the_gap_before_a_reservation_if_it_fits_there():
    def start_s(limit_s):
        later = [booked({0: range(8)}, "p", starts_in=3 * HOUR, ends_in=DAY)]
        decided = plan(snapshot(hosts(1), [job("j", limit_s=limit_s)], FULL, reservations=later))
        return decided.starts_s["j"] - NOW

    assert (start_s(2 * HOUR - 60), start_s(2 * HOUR - 59)) == (HOUR, DAY)


def test_each_waiting_job_has_a_place_and_an_estimate():
    queue = [
        job("first", waited=9, limit_s=600),
        job("second", limit_s=600),
        job("after", after=["second"]),
        job("poor", org="poor", hold_idr=1),
        job("paused", not_before_s=NOW + 10),
        job("capped", org="other"),
        job("too-large", 2, org="p"),
    ]
    allowances = {"poor": Allowance(0), "other": Allowance(9, gpus=0, max_gpus=8)}
    taken = snapshot(hosts(1), queue, FULL, allowances)
    decided = plan(taken)
    found = zip(decided.waits, forecast(taken, decided), strict=True)
    assert {wait[0].job_id: (place, start_s - NOW) for wait, (place, start_s) in found} == {
        "first": (1, HOUR),
        "too-large": (2, UNKNOWN),
        "second": (3, HOUR + 600),
        "after": (4, HOUR + 1200),
        "poor": (5, UNKNOWN),
        "paused": (6, 2 * HOUR + 1200),
        "capped": (7, 3 * HOUR + 1200),
    }


@pytest.mark.parametrize("left", [UNKNOWN, 6 * DAY, 300 * DAY])
def test_an_organisation_cannot_idle_the_fleet_behind_its_own_small_job(left):
    queue = [job("huge", 4, waited=5 * DAY, limit_s=60), job("small", gpus=1, org="p")]
    busy = [run("own", {0: [0]}, org="o", left=left)]
    assert outcome(hosts(4), queue, busy)["small"] == {0: [1]}


@pytest.mark.parametrize("ends_in", [2 * DAY, 60 * DAY])
def test_a_first_job_that_waits_for_a_far_reservation_leaves_the_next_its_promise(ends_in):
    queue = [
        job("endless", gpus=1, priority=2),
        job("gang", 2, limit_s=600, priority=1),
        job("long", limit_s=HOUR + 1),
    ]
    later = [booked({0: range(8), 1: range(8)}, "p", ends_in - DAY, ends_in)]
    assert outcome(hosts(2), queue, HALF, reservations=later)["long"] == "SET_ASIDE"


def test_only_as_many_of_a_sweeps_jobs_compete_as_may_start():
    queue = [job(str(n), waited=5 * DAY, sweep_id="s", limit_s=600) for n in range(3)]
    taken = snapshot(hosts(1), queue, FULL, sweep_room={"s": 1})
    decided = plan(taken)
    assert ([why.name for _, why in decided.waits], list(decided.starts_s)) == (
        ["CAPACITY", "SWEEP", "SWEEP"],
        ["0"],
    )
    assert [start_s - NOW for _, start_s in forecast(taken, decided)] == [3600, 4200, 4800]


def test_a_dependent_jobs_estimate_allows_for_those_ahead_of_it():
    queue = [job("next", limit_s=DAY), job("after", after=["a"])]
    taken = snapshot(hosts(1), queue, FULL)
    assert [start_s - NOW for _, start_s in forecast(taken, plan(taken))] == [HOUR, HOUR + DAY]


def test_a_promise_does_not_carry_a_job_past_one_that_was_ahead_of_it():
    busy = [run("a", {0: range(8)}, left=600), run("b", {1: range(4)}, left=5 * HOUR)]
    queue = [job("light", limit_s=HOUR), job("aged", 2, org="heavy", waited=5 * DAY, limit_s=DAY)]
    assert plan(
        snapshot(hosts(2), queue, busy, recent_gpus={("heavy", "h200", False): 16})
    ).promised == {
        "light": 1,
        "aged": 2,
    }


def test_jobs_that_nothing_can_be_kept_for_cost_no_other_organisation_its_promise():
    hopeless = [job(str(n), 3, org="p", waited=9 * DAY, limit_s=60 + n) for n in range(40)]
    queue = [*hopeless, job("gang", 2, waited=DAY, limit_s=60), job("long", gpus=1)]
    assert outcome(hosts(2), queue, HALF)["long"] == "SET_ASIDE"


@pytest.mark.parametrize(("ends_in", "expected"), [(HOUR, {0: [4]}), (DAY, "SET_ASIDE")])
@pytest.mark.parametrize("starts_in", [-1, 600])
def test_a_node_is_kept_for_a_reservation_only_if_it_comes_in_time(starts_in, ends_in, expected):
    short = booked({}, "p", starts_in, ends_in)._replace(missing=job("").shape)
    busy = [run("a", {0: range(4)}, left=10 * HOUR)]
    assert outcome(hosts(1), [job("j", gpus=1)], busy, reservations=[short])["j"] == expected
