import pytest

from gardu_agent.access.in_job import srun_options
from gardu_agent.access.in_job.caller import ToolError


@pytest.mark.parametrize(
    ("option", "gpus"),
    [("--gres=none", 0), ("--gres=gpu", 1), ("--gres=gpu:a100:4", 4), ("--gpus-per-node=2", 2)],
)
def test_a_steps_gpus(option, gpus):
    assert srun_options.read([option, "true"]).gpus_per_node == gpus


@pytest.mark.parametrize("gres", ["tmp:100", "gpu:1,tmp:100"])
def test_another_resource_is_not_taken_for_gpus(gres):
    with pytest.raises(ToolError, match="cannot be honoured"):
        srun_options.read([f"--gres={gres}", "true"])
