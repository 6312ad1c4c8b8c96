from types import SimpleNamespace

import pytest

from gardu.errors import InputError
from gardu.protocol.agent import Spare
from gardu_agent.limits import cgroup, resources
from gardu_agent.limits.resources import Limits

MACHINE = Limits(cpus=129, memory_mib=1_000_000, processes=100_000)


@pytest.mark.parametrize(
    ("cpus", "memory_mib", "gpu_fraction", "expected"),
    [
        pytest.param(None, None, 1 / 8, Limits(16, 112_500, 9000), id="share"),
        pytest.param(None, None, 1, Limits(128, 900_000, 32_768), id="whole"),
        pytest.param(0.5, 100, 1 / 8, Limits(0.5, 100, 9000), id="asked"),
        pytest.param(200, None, 1 / 8, Limits(129, 112_500, 9000), id="more-cores-than-there-are"),
        pytest.param(None, None, 1 / 2000, Limits(1, 512, 36), id="floors"),
    ],
)
def test_a_job_gets_what_it_asks_for_or_its_gpus_share(cpus, memory_mib, gpu_fraction, expected):
    job = SimpleNamespace(cpus=cpus, memory_mib=memory_mib, devices=[0])
    assert resources.of_job(job, gpu_fraction, resources.of_node(MACHINE), MACHINE.cpus) == expected


def test_a_job_with_no_gpu_has_processes_enough_and_a_low_weight():
    job = SimpleNamespace(cpus=2, memory_mib=100, devices=[])
    limits = resources.of_job(job, 1 / 2000, resources.of_node(MACHINE), MACHINE.cpus)
    assert (limits.cpus, limits.processes, resources.cpu_shares(limits)) == (2, 1024, 128)


def test_the_spare_comes_out_of_the_gpus_shares_unless_those_are_given():
    spare = Spare(cpus=8, memory_mib=100_000)
    assert resources.beside(spare, MACHINE) == Limits(120, 800_000, 64_000)
    assert resources.beside(spare, MACHINE, 4, 250_000) == Limits(4, 250_000, 20_000)
    for given in ((122, None), (None, 950_000)):
        with pytest.raises(InputError, match="--spare-"):
            resources.beside(spare, MACHINE, *given)
    with pytest.raises(InputError, match="--spare-cpus"):
        resources.beside(Spare(cpus=128), MACHINE)


def test_agents_that_divide_a_machines_memory_leave_it_pids():
    assert resources.of_node(MACHINE, 4, 250_000) == Limits(4, 250_000, 20_000)


@pytest.mark.parametrize(
    "given", [(0, None), (130, None), (float("nan"), None), (1, 0), (1, 2**20)]
)
def test_an_agent_cannot_offer_nothing_or_more_than_there_is(given):
    with pytest.raises(InputError, match="that are here"):
        resources.of_node(MACHINE, *given)


def write_cgroup(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in {"cgroup.procs": "", **files}.items():
        (folder / name).write_text(f"{text}\n")
    return dict.fromkeys(cgroup.CONTROLLERS, str(folder))


def test_an_agent_keeps_within_the_limits_of_the_cgroups_above_it(tmp_path, monkeypatch):
    write_cgroup(tmp_path, {"memory.max": 2**30, "cpu.max": "50000 100000", "pids.max": "max"})
    own = {"memory.max": "max", "cpu.max": "max 100000", "pids.max": 7}
    folders = write_cgroup(tmp_path / "step", own)
    monkeypatch.setattr(cgroup, "folders_of", lambda _: folders)
    assert resources.of_this_process() == Limits(0.5, 1024, 7)


V1_KILL = {"memory.limit_in_bytes": 1000, "memory.oom_control": "under_oom 0\noom_kill 1"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": 1000, "memory.events": "max 9\noom 0\noom_kill 0"}, None),
        ({"memory.max": 1000, "memory.events": "max 9\noom 1\noom_kill 1"}, ("memory", 1000)),
        ({"memory.max": 1000, "memory.events": "max 9\noom 0\noom_kill 1"}, ("node", 1000)),
        (V1_KILL | {"memory.max_usage_in_bytes": 1000}, ("memory", 1000)),
        (V1_KILL | {"memory.max_usage_in_bytes": 400}, ("node", 1000)),
        ({"pids.max": 50, "pids.events": "max 1", "pids.peak": 50}, ("pids", 50)),
        ({"pids.max": 50, "pids.events": "max 1"}, ("pids", 50)),
        ({"pids.max": 50, "pids.events": "max 1", "pids.peak": 20}, None),
        ({"pids.max": 50, "pids.events": "max 0", "pids.peak": 50}, None),
    ],
)
def test_a_job_is_blamed_only_for_its_own_limit(tmp_path, files, expected):
    assert cgroup.passed_limit(write_cgroup(tmp_path, files)) == expected
