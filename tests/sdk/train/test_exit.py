"""A gloo thread that outlives its script can abort Python as it exits."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT, clean_env, free_port

RUN_AND_LIST_THREADS = """
import pathlib, runpy, sys
still_there = runpy.run_path(sys.argv.pop(), run_name="__main__")
print("threads", *(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.parametrize("script", ["sdk/gardu/train/_demo.py", "examples/ddp/train.py"])
def test_no_gloo_thread_is_left_when_a_script_has_ended(script, tmp_path):
    env = clean_env(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), RANK=0, WORLD_SIZE=1)
    env |= {"GARDU_OUTPUT_DIR": tmp_path, "GARDU_PROGRESS_FILE": tmp_path / "progress"}
    command = [sys.executable, "-c", RUN_AND_LIST_THREADS, ROOT / script]
    printed = subprocess.check_output(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, text=True)
    threads = printed.partition("threads")[2].split()
    assert threads
    assert [name for name in threads if "gloo_runloop" in name] == []
