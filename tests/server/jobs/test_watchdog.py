import asyncio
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


def test_a_long_wait_for_the_writer_loses_no_node(world, monkeypatch):
    customer = world.customer()
    job_id = customer.start()
    world.run_for(20, 5)
    world.watchdog.look()
    write, free_at = world.platform.write, world.now + timedelta(seconds=60)

    def write_when_free():
        world.now = max(world.now, free_at)
        return write()

    monkeypatch.setattr(world.platform, "write", write_when_free)
    while world.now < free_at:
        world.now += timedelta(seconds=1)
        world.watchdog.look()
    assert customer.job(job_id).state == "running"


def test_silence_counts_only_while_the_event_loop_could_hear_a_node(world):
    customer = world.customer()
    job_id = customer.start()

    async def run_once():
        following = asyncio.create_task(world.watchdog.follow_event_loop())
        await asyncio.sleep(0)
        following.cancel()

    def state_after_silence(*, is_blocked):
        for _ in range(20):
            world.now += timedelta(seconds=2)
            if not is_blocked:
                asyncio.run(run_once())
            world.watchdog.step()
        return customer.job(job_id).state

    assert state_after_silence(is_blocked=True) == "running"
    assert state_after_silence(is_blocked=False) == "queued"
