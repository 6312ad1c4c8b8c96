import pytest

from gardu_server.fleet.allocations import JobInfo
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_worker.providers import sbatch_options

BY_LABEL = ["--exclusive=mcs", "--mcs-label=org_a"]


def options_for(of_pool=(), plugin="mcs/none", parameters="(null)", **job):
    spec = {"exclusive": False, "slurm": {"gres": "gpu", "options": list(of_pool)}}
    info = JobInfo("job_a", "org_a", 2, None, False, None)._replace(**job)
    request = ProviderRequest("create", "p", Machine("m", {}), ["n-0"], 2, 0, info)
    config = f"MCSPlugin               = {plugin}\nMCSParameters           = {parameters}\n"
    return sbatch_options.build(spec, request, 0, config)[1:-3]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["--exclusive"]),
        ({"plugin": "mcs/user"}, ["--exclusive"]),
        ({"plugin": "mcs/label"}, BY_LABEL),
        ({"plugin": "mcs/label", "parameters": "ondemand,ondemandselect"}, BY_LABEL),
        ({"plugin": "mcs/label", "parameters": "ondemand,noselect"}, ["--exclusive"]),
        ({"plugin": "mcs/label", "is_exclusive": True}, ["--exclusive"]),
        ({"plugin": "mcs/label", "of_pool": ["--exclusive"]}, ["--exclusive"]),
        ({"plugin": "mcs/label", "of_pool": ["--mcs-label", "all"]}, BY_LABEL),
        ({"of_pool": ["--exclusive=user", "-s", "-p", "gpu"]}, ["--exclusive", "-p", "gpu"]),
    ],
)
def test_a_machine_is_shared_only_where_slurm_keeps_organisations_apart(given, expected):
    assert options_for(**given) == expected


def test_what_a_job_asks_for_replaces_the_pools_figure():
    of_pool = ["-c8", "--mem-per-gpu", "100G", "--mem-bind=local"]
    assert options_for(of_pool, millicpus=2500) == [
        "--cpus-per-task=3",
        "--exclusive",
        *of_pool[1:],
    ]
    assert options_for(of_pool, memory_mib=1024) == [
        "--mem=1280M",
        "--exclusive",
        "-c8",
        "--mem-bind=local",
    ]
