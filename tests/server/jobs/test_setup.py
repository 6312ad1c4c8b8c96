"""What the server does for a job that has a `setup`."""

from gardu_server.jobs import service as jobs
from gardu_server.jobs.launching import assignments


def test_a_trial_has_time_for_its_setup_and_its_node_learns_the_grids_variables(world):
    customer = world.customer()
    for node in world.nodes:
        node.is_silent = True
    spec = {"command": "train", "setup": "make", "env": {"SEED": "1"}}
    sweep = customer.client.submit_sweep(spec | {"sweep": {"grid": {"env.LR": [1, 2]}}})
    world.settle()
    job, settings = (
        world.read(jobs.find, customer.caller, sweep.job_ids[0]),
        world.platform.settings,
    )
    allowed_seconds = settings.start_timeout_seconds + settings.install_timeout_seconds
    assert (job.deadline_at - world.now).total_seconds() == allowed_seconds
    given = [one for node in world.nodes for one in world.read(assignments.of_node, node.id)[0]]
    assert [one.sweep_variables for one in given] == [["LR"], ["LR"]]
