"""Going on from another job, and checkpoints on nodes that share no file system."""

import pytest
import torch

from gardu import InputError
from gardu.train import Checkpointer
from gardu.train._store import Store
from gardu.train.huggingface import CheckpointCallback


def saved_at(folder, *steps, width=2):
    model = torch.nn.Linear(width, 1)
    with Checkpointer(model, folder=folder) as saves:
        for step in steps:
            torch.nn.init.constant_(model.weight, step)
            saves.save(step)


def resumed(folder):
    model = torch.nn.Linear(2, 1)
    with Checkpointer(model, folder=folder) as saves:
        return saves.resume(), model.weight[0, 0].item()


def test_a_job_starts_from_anothers_checkpoint_until_it_has_its_own(tmp_path, monkeypatch):
    saved_at(tmp_path / "other", 7, 8)
    before = sorted((tmp_path / "other").rglob("*"))
    monkeypatch.setenv("GARDU_RESUME_DIR", str(tmp_path / "other"))
    monkeypatch.setenv("GARDU_ATTEMPT", "2")
    assert resumed(tmp_path / "own") == (8, 8)
    last = CheckpointCallback(folder=tmp_path / "own").last_checkpoint
    assert last == str(tmp_path / "other/attempt-1/checkpoint-8")
    saved_at(tmp_path / "own", 9, 10, 11)
    assert resumed(tmp_path / "own") == (11, 11)
    assert sorted((tmp_path / "other").rglob("*")) == before


def test_another_job_with_no_checkpoint_or_another_model_is_refused(tmp_path, monkeypatch):
    (tmp_path / "other/attempt-1/checkpoint-3").mkdir(parents=True)
    monkeypatch.setenv("GARDU_RESUME_DIR", str(tmp_path / "other"))
    with pytest.raises(InputError, match="no complete checkpoint"):
        resumed(tmp_path / "own")
    with pytest.raises(InputError, match="no complete checkpoint"):
        CheckpointCallback(folder=tmp_path / "own")
    saved_at(tmp_path / "other", 4, width=3)
    with pytest.raises(InputError, match=r"weight is \[1, 3\] there, and is \[1, 2\] here"):
        resumed(tmp_path / "own")


@pytest.mark.parametrize("lost", ["*.distcp", ".metadata"])
def test_a_checkpoint_that_lacks_a_file_is_passed_over_and_not_kept(tmp_path, monkeypatch, lost):
    saved_at(tmp_path, 1, 5)
    next(tmp_path.glob(f"*/checkpoint-5/{lost}")).unlink()
    monkeypatch.setenv("GARDU_ATTEMPT", "2")
    with Checkpointer(torch.nn.Linear(2, 1), folder=tmp_path) as saves:
        assert saves.resume() == 1
        saves.save(2)
    assert {path.name for path in tmp_path.glob("*/checkpoint-*")} == {
        "checkpoint-1",
        "checkpoint-2",
    }


@pytest.mark.parametrize(
    ("is_local", "local_rank", "left"),
    [("1", "0", [2, 3]), ("1", "1", [1, 2, 3]), ("0", "0", [1, 2, 3])],
)
def test_a_node_prunes_only_a_folder_of_its_own(tmp_path, monkeypatch, is_local, local_rank, left):
    monkeypatch.setenv("GARDU_CHECKPOINT_IS_LOCAL", is_local)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    store = Store(tmp_path)
    for step in 1, 2, 3:
        store.path_for(step).mkdir()
        store.follow_commit(step, keep=2)
    assert sorted(store.folder.iterdir()) == [store.path_for(step) for step in left]
    assert Store(tmp_path).complete() == []  # Only rank 0 marks one.
