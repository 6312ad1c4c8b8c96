from datetime import timedelta

from gardu_server.core.leases import Lease


def test_a_lease_has_one_holder_and_a_stale_token_cannot_write(world):
    first, second = Lease("work", 10), Lease("work", 10)
    assert (first.lead(world.platform), second.lead(world.platform)) == (True, False)
    world.now += timedelta(seconds=10)
    assert (second.lead(world.platform), first.lead(world.platform)) == (True, False)
    assert (world.write(first.release), world.write(second.release)) == (False, True)
