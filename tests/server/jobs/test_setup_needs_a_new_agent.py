"""An agent of 0.1.0 would run the command without its `setup`, or on another Python."""

import pytest


@pytest.mark.parametrize("key", [{"setup": "make"}, {"python": "3.12"}], ids=lambda key: min(key))
def test_such_a_job_is_never_given_to_it(world, key):
    old = world.add_node("old", lacks=None)
    customer = world.customer()
    job_id = customer.submit(**key)
    world.settle()
    assert old.processes == {}
    [attempt, *_] = customer.job(job_id).attempts
    assert f"The agent on old is too old for '{min(key)}'." in attempt.reason.message
    assert attempt.cost_idr == 0
