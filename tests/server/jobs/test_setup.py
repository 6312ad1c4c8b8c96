"""What the server does for a job that has a `setup`."""

from gardu_server.jobs import service as jobs


def test_a_job_has_time_for_its_setup(world):
    customer, settings = world.customer(), world.platform.settings
    for node in world.nodes:
        node.is_silent = True
    job_id = customer.submit(setup="make")
    world.settle()
    job = world.read(jobs.find, customer.caller, job_id)
    allowed_seconds = settings.start_timeout_seconds + settings.install_timeout_seconds
    assert (job.deadline_at - world.now).total_seconds() == allowed_seconds
