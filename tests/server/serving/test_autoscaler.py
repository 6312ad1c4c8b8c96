import random
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from benchmarks import autoscaling
from gardu_server.serving import rollout
from gardu_server.serving.autoscaler import Autoscaler, Policy

POLICY = Policy(min_replicas=0, max_replicas=10, target_in_flight=10, scale_down_delay=60)


def wanted_through(loads, policy=POLICY, *, starts=True):
    scaler, wanted = Autoscaler(0), [0]
    for second, load in enumerate(loads, 1):
        wanted.append(scaler.step(policy, second, load, wanted[-1] * starts))
    return wanted


def test_a_load_that_hovers_at_a_boundary_does_not_flap():
    noise = random.Random(1)
    wanted = wanted_through(max(0, noise.gauss(31, 8)) for _ in range(1200))
    assert sum(a != b for a, b in pairwise(wanted[60:])) <= 2


def test_requests_that_pile_up_in_a_cold_start_do_not_buy_the_maximum():
    assert max(wanted_through(range(0, 1000, 10), starts=False)) == 2


@given(st.lists(st.tuples(st.none() | st.integers(0, 300), st.integers(1, 90)), max_size=8))
def test_it_keeps_its_bounds_and_never_shrinks_soon_after_growing(stretches):
    loads = [load for load, seconds in stretches for _ in range(seconds)]
    wanted, grew_at = wanted_through(loads), -60
    for second, (before, after) in enumerate(pairwise(wanted)):
        grew_at = second if after > before else grew_at
        assert (loads[second] is not None) <= after <= 10
        assert after >= before or second - grew_at >= 60


@given(
    st.integers(0, 5), st.lists(st.tuples(st.booleans(), st.booleans()), max_size=8), st.booleans()
)
def test_a_rollout_keeps_as_many_ready_as_it_can(wanted, kinds, makes_room):
    members = [
        rollout.Candidate(str(n), new, ready, True, ready) for n, (new, ready) in enumerate(kinds)
    ]
    moves = rollout.plan(wanted, members, makes_room=makes_room)
    kept = [member for member in members if member.job_id not in moves.retire]
    before, after = (sum(member.is_ready for member in group) for group in (members, kept))
    assert min(before, wanted - makes_room) <= after <= wanted
    assert sum(member.is_current for member in kept) + moves.start <= wanted


def test_on_a_real_trace_it_costs_less_than_a_fleet_for_the_peak(shared_data):
    requests = autoscaling.read(shared_data / "traces/azure_llm_2023_conv.csv")
    peak = autoscaling.peak_replicas(requests)
    fixed, scaled = (autoscaling.replay(requests, fewest, peak) for fewest in (peak, 1))
    assert (len(fixed.waits_s), len(scaled.waits_s), max(fixed.waits_s)) == (19_366, 19_366, 0)
    assert scaled.gpu_hours < fixed.gpu_hours
    assert sorted(scaled.waits_s)[9_683] == 0
