"""Erasure on a Kubernetes pool, whose pods each see only their own organisation's files."""

from datetime import timedelta

from gardu_server.fleet import provisioning
from gardu_server.ops import org_data
from gardu_worker.providers.base import ProviderError


def test_the_sweep_asks_until_the_claim_and_each_host_are_erased(cloud):
    world, cloud.boots_at_once = cloud.world, False
    cloud.pool(
        "kubernetes", kubernetes={"shared_claim": "shared"}, cache_dir="/cache", idle_timeout=600
    )
    customer, asked, answers = world.customer(), [], [ProviderError("full"), False, True, True]
    job_id = customer.start()
    cloud.boot(host="gpu-7")
    cloud.run_for(2)
    world.finish(job_id)
    cloud.run_for(2)

    def erase(*arguments):
        asked.append(arguments)
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    cloud.erase, cloud.delete_folder = erase, lambda *_: True
    org_data.erase(world.platform, customer.org_id)
    for _ in range(3):
        world.now += timedelta(seconds=301)
        cloud.run_for(1)
    assert sorted(asked) == [
        (customer.org_id, [job_id], host) for host in ("", "", "gpu-7", "gpu-7")
    ]
    assert world.read(provisioning.due_erasures, "p") == []
