import pytest

from tests.simulation.simulation import Simulation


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
    assert seen["ran with no GPU"] > 0
    assert min(seen[name] for name in ("refunded", "one node restarted", "gang restarted")) > 0
