import pytest

from tests.simulation.simulation import Simulation
from tests.support.recovery import on_sqlite


@pytest.mark.parametrize(
    ("new_database", "mounts"),
    [("sqlite", "shared"), ("sqlite", "apart"), ("postgresql", "mixed")],
    indirect=["new_database"],
)
def test_a_short_simulation_keeps_every_invariant(new_database, mounts):
    seen = Simulation(1, mounts, **new_database()).run(2500)
    # Or it would pass by never getting anywhere.
    assert set(seen) >= {"succeeded", "failed", "cancelled", "node_lost", "crash in speak"}
    assert seen["delivering"] > 0
    assert min(seen[name] for name in ("refunded", "one node restarted", "gang restarted")) > 0


@on_sqlite
def test_jobs_with_no_gpu_keep_them_too(new_database):
    seen = Simulation(1, "shared", gpu_counts=(0, 0, 2, 4), **new_database()).run(2000)
    assert min(seen["ran with no GPU"], seen["gave way"]) > 0
