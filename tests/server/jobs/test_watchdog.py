from datetime import timedelta

from gardu_server.jobs.ending import repairs


def test_a_freeze_in_the_middle_of_a_check_loses_no_node(world, monkeypatch):
    customer = world.customer()
    job_id = customer.start()
    world.run_for(20, 5)

    def freeze(platform):
        world.now += timedelta(seconds=300)

    with monkeypatch.context() as patch:
        patch.setattr(repairs, "leave_unfit_nodes", freeze)
        world.watchdog.look()
    world.watchdog.look()
    assert customer.job(job_id).state == "running"
