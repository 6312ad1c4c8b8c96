import pytest

from tests.support.jobs import await_log
from tests.support.processes import eventually
from tests.testbeds.commands import run as call

pytestmark = pytest.mark.provider("slurm")


def test_a_machine_serves_one_organisation_and_slurm_gets_the_jobs_cpus_and_memory(site):
    spec = site.rig.pool()
    spec["slurm"]["options"] += ["--oversubscribe", "--cpus-per-gpu=1", "--mem-per-gpu=1G"]
    site.admin.apply_pool(spec)
    # This takes precedence over --exclusive, but Slurm never gives a GPU out twice.
    call("scontrol", "update", "PartitionName=gpu", "OverSubscribe=FORCE:4")
    site.rig.exits.callback(call, "scontrol", "update", "PartitionName=gpu", "OverSubscribe=NO")
    first, second = site.customer(), site.customer()
    job = first.submit({"command": "echo up; sleep 600", "nodes": 2, "cpus": 3, "memory": "2GiB"})
    await_log(first, job, "up", 2)
    assert call("squeue", "--noheader", "--format=%c %m").stdout == "3 2304M\n"
    assert "TresPerNode=gres:gpu:1\n" in call("scontrol", "show", "step").stdout

    other = second.submit({"command": "true"})
    eventually(lambda: "PENDING Resources" in call("squeue", "--format=%T %r").stdout)
    first.cancel(job.id)
    assert second.wait(other.id).state == "succeeded"
    first.wait(job.id)
    site.await_empty()
