from tests.simulation.simulation import Simulation


def test_a_short_simulation_keeps_every_invariant(new_database):
    seen = Simulation(1, **new_database()).run(5000)
    # Or it would pass by never getting anywhere.
    assert set(seen) >= {"succeeded", "failed", "cancelled", "node_lost", "crash in speak"}
    assert seen["refunded"] > 0
