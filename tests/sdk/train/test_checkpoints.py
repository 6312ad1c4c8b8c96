import json
import subprocess
import sys

import pytest
import torch

from gardu import InputError
from gardu.planner.faults import best_interval_seconds
from gardu.train import AttemptReplaced, Checkpointer, _store, report_progress
from gardu.train._store import Store
from tests.support.processes import clean_env


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    def open_store(number):
        monkeypatch.setenv("GARDU_ATTEMPT", str(number))
        return Store(tmp_path)

    return open_store


def write(store, step, keep=1):
    store.path_for(step).mkdir(parents=True, exist_ok=True)
    store.commit(step, keep)


def steps(store):
    return [(saved.attempt, saved.step) for saved in store.complete()]


def test_only_committed_checkpoints_count_and_the_last_n_are_kept(attempt, tmp_path):
    first = attempt(1)
    for step in (9, 10, 11):
        write(first, step, keep=2)
    first.path_for(12).mkdir()
    second = attempt(2)
    assert steps(second) == [(1, 10), (1, 11)]
    write(second, 12, keep=2)
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/checkpoint-*"))
    assert left == ["attempt-1/checkpoint-11", "attempt-2/checkpoint-12"]


def test_a_replaced_attempt_can_neither_commit_nor_delete(attempt):
    old = attempt(1)
    write(old, 10)
    new = attempt(2)
    with pytest.raises(AttemptReplaced):
        write(old, 20)
    assert steps(new) == steps(attempt(3)) == [(1, 10)]
    with pytest.raises(AttemptReplaced):
        attempt(2)


def test_a_takeover_in_the_middle_of_a_commit_still_finds_a_whole_checkpoint(attempt, monkeypatch):
    old, seen = attempt(1), []
    write(old, 10)
    complete = old.complete

    def taken_over_after_the_fence_check():
        seen.append(attempt(2).complete()[-1])
        return complete()

    monkeypatch.setattr(old, "complete", taken_over_after_the_fence_check)
    write(old, 20)
    assert (seen[0].step, (seen[0].path / _store._COMPLETE).exists()) == (20, True)


def test_the_interval_follows_the_cost_of_a_save_and_the_rate_of_faults(tmp_path, monkeypatch):
    assert best_interval_seconds(2, 10, 3600) == 120
    assert best_interval_seconds(2, 100, 3600) == 200
    assert best_interval_seconds(60, 100, 10**7) == 1800
    monkeypatch.setenv("GARDU_MTBF_SECONDS", str(10**15))
    with Checkpointer(torch.nn.Linear(1, 1), folder=tmp_path) as saves:
        assert saves.interval_seconds == 60
        saves.save(1)
    assert saves.interval_seconds == 1800


def test_a_checkpoint_holds_its_own_step_though_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("GARDU_PROGRESS_FILE", str(tmp_path / "progress"))
    model, position = torch.nn.Linear(300, 300), {}
    with Checkpointer(
        model, extras={"position": position}, every_steps=2, folder=tmp_path
    ) as saves:
        for step in range(1, 6):
            model.weight.data.fill_(step)
            position["row"] = step
            report_progress(step, loss=torch.tensor(0.5))
            saves.step(step)
    assert (saves.resume(), model.weight.unique().tolist(), position) == (4, [4], {"row": 4})
    lines = [json.loads(line) for line in (tmp_path / "progress").read_text().splitlines()]
    assert lines[0] == {"step": 1, "loss": 0.5}
    assert [line["checkpoint"] for line in lines if line.get("age_seconds")] == ["step-2", "step-4"]


@pytest.mark.parametrize("save_at", [0, 2, 5])
def test_saving_and_resuming_leave_adam_exactly_as_it_was(tmp_path, save_at):
    def train(folder, save_at):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 1) for name in ("early", "late")})
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        with Checkpointer(model, optimizer, folder=tmp_path / folder) as saves:
            for step in range(saves.resume(), 8):
                if step == save_at:
                    saves.save(step)
                optimizer.zero_grad()
                used = ["early", "late"] if step > 3 else ["early"]
                sum(model[name](torch.randn(3)).square() for name in used).backward()
                optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()]

    assert train("plain", None) == train("saved", save_at) == train("saved", None)


def test_a_failed_save_is_raised_and_never_committed(tmp_path):
    saves = Checkpointer(torch.nn.Linear(1, 1), folder=tmp_path)
    (tmp_path / "attempt-1/checkpoint-1").touch()
    with pytest.raises(BaseException, match="checkpoint-1"), saves:
        saves.save(1)
    assert saves.resume() == 0
    with pytest.raises(InputError, match="keep"):
        Checkpointer(torch.nn.Linear(1, 1), keep=0)


# The ranks are forked, since each would take seconds to import torch for itself.
SHARDED = """
import multiprocessing, os, signal, sys, torch, torch._dynamo
from torch.distributed.fsdp import fully_shard
from gardu.train import Checkpointer

def train(rank, ranks, folder, store):
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
    model = fully_shard(torch.nn.Linear(6, 6), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with Checkpointer(model, optimizer, folder=folder) as saves:
        done = saves.resume()
        for step in range(done + 1, 9):
            batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(batch.chunk(ranks)[rank]).square().mean().backward()
            optimizer.step()
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            saves.step(step)
    print([done, model.weight.full_tensor().tolist()])
    torch.distributed.destroy_process_group()

Process = multiprocessing.get_context("fork").Process
for ranks, folder in (2, "stopped"), (1, "stopped"), (1, "fresh"):
    store = f"file://{os.getcwd()}/store-{ranks}-{folder}"
    gang = [Process(target=train, args=(rank, ranks, folder, store)) for rank in range(ranks)]
    for process in gang: process.start()
    for process in gang: process.join()
    print([process.exitcode for process in gang], flush=True)
"""


def test_ranks_agree_on_the_step_to_stop_at_and_resume_on_another_world_size(tmp_path):
    env = clean_env(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
    printed = subprocess.check_output([sys.executable, "-c", SHARDED], env=env, cwd=tmp_path)
    stop_codes, (done, resumed), _, (_, undisturbed), _ = map(json.loads, printed.splitlines())
    assert (stop_codes, done) == ([143, 143], 5)
    torch.testing.assert_close(torch.tensor(resumed), torch.tensor(undisturbed), rtol=0, atol=1e-5)
