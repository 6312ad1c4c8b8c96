"""A job that pays for GPUs never computes on the CPU."""

import pytest
import torch

from gardu.train import GpuUnusable, pick_device
from gardu.train._recipes import ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA starts here")


@pytest.fixture(autouse=True)
def _in_a_job(monkeypatch):
    monkeypatch.setenv("GARDU_JOB_ID", "job_1")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_a_recipe_that_was_given_gpus_fails_without_them(monkeypatch, variable):
    monkeypatch.setenv(variable, "GPU-a")
    with pytest.raises(GpuUnusable, match="cannot use cuda:0"), ranks.joined():
        pass


def test_cpu_slots_get_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device() == torch.device("cpu")


def test_outside_gardu_a_machine_with_no_gpu_gets_the_cpu(monkeypatch):
    monkeypatch.delenv("GARDU_JOB_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert pick_device() == torch.device("cpu")
