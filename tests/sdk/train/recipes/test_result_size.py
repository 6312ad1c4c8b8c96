"""A result that could not be delivered is refused before the meter starts."""

import shutil
from types import SimpleNamespace

import pytest

from gardu.errors import InputError
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.result_size import HAS_GPUS_VARIABLE, LIMIT_VARIABLE
from gardu.train._recipes import batch_infer, finetune, pretrain
from gardu.train._recipes.room import require_room

STAGES = {"pretrain": pretrain, "finetune": finetune, "batch-infer": batch_infer}


@pytest.fixture(autouse=True)
def _job_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for recipe in (finetune, batch_infer):  # Other tests in this process may want them.
        monkeypatch.setattr(recipe, "hide_packages", lambda: None)


def prepare(name, **options):
    STAGES[name].prepare(catalogue.read({"name": name, "model": "debug"} | options))


@pytest.mark.parametrize(
    ("name", "options", "kib"),
    [
        ("pretrain", {}, 834),
        ("finetune", {"method": "full"}, 423),
        ("finetune", {}, 134),
        ("finetune", {"merge": True}, 557),
        ("batch-infer", {}, 38),
        ("batch-infer", {"task": "embed"}, 194),
    ],
)
def test_the_limit_is_held_against_the_results_size(monkeypatch, name, options, kib):
    monkeypatch.setenv(LIMIT_VARIABLE, str((kib - 2) * 1024))
    with pytest.raises(InputError, match=rf"about {kib}\S* KiB, .* at most {kib - 2} KiB"):
        prepare(name, **options)
    monkeypatch.setenv(LIMIT_VARIABLE, str((kib + 2) * 1024))
    prepare(name, **options)


def test_pretrain_outputs_half_as_much_on_gpus_and_nothing_without_export(monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1000")
    prepare("pretrain", export=False)
    monkeypatch.setenv(HAS_GPUS_VARIABLE, "1")
    with pytest.raises(InputError, match=r"about 417\.1 KiB"):
        prepare("pretrain")


def test_a_node_needs_room_for_its_part_of_the_result_and_of_a_checkpoint(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    require_room(40, 60)
    with pytest.raises(InputError, match="would need 160 bytes on a disk that has 100 bytes free"):
        require_room(40, 120)
    monkeypatch.setenv("GARDU_CHECKPOINT_IS_LOCAL", "1")
    monkeypatch.setenv("GARDU_SHARD_COUNT", "2")
    require_room(40, 120)
    monkeypatch.setenv("GARDU_SHARD_INDEX", "1")
    require_room(4000, 200)
