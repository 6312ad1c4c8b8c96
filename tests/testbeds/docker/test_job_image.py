import os

from tests.testbeds.commands import run


def test_any_user_can_train_and_run_the_agent():
    script = """
        python -c 'import torch, gardu.train'
        torchrun --help
        pip check
        python -m venv --without-pip /tmp/venv
        gardu agent --help
    """
    container = ["docker", "run", "--rm", "--network=none", "--user=54321:54321"]
    shown = run(*container, os.environ["TEST_JOB_IMAGE"], "sh", "-ec", script).stdout
    assert "--nproc-per-node" in shown
    assert "Usage: gardu agent" in shown
