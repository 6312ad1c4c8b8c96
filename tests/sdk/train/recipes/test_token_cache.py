"""Each `prepare` here has a new home, as an attempt has, and all share one cache."""

import json
import tempfile
from pathlib import Path

import pytest

from gardu.spec.recipes import catalogue
from gardu.train._recipes import finetune, pretrain
from gardu.train._recipes.debug_model import make_debug_model
from gardu.train._recipes.pretrain import corpus
from tests.support.model_jobs import write_json_lines

ROWS = [{"text": f"row {n} " * 20, "other": f"another {n} " * 20} for n in range(20)]
PRETRAIN = {"name": "pretrain", "model": "debug", "steps": 1, "data": "rows.jsonl"}
FINETUNE = {"name": "finetune", "model": "./mine", "data": "rows.jsonl", "text_field": "text"}
CACHED = "The tokens come from the cache."


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    """Returns the log, and the files that the training reads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finetune, "hide_packages", lambda: None)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GARDU_TOKEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GARDU_TOKEN_CACHE_BYTES", str(2**20))
    (tmp_path / "cache").mkdir()
    make_debug_model().rename(tmp_path / "mine")
    write_json_lines(tmp_path / "rows.jsonl", ROWS)

    def run(options, **changes):
        home = Path(tempfile.mkdtemp(dir=tmp_path))
        monkeypatch.setenv("HOME", str(home))
        recipe = catalogue.read(options | changes)
        (pretrain if recipe.name == "pretrain" else finetune).prepare(recipe)
        files = {path.name: path.read_bytes() for path in home.glob("recipe/*") if path.is_file()}
        lines = capsys.readouterr().out.splitlines(keepends=True)
        return "".join(line for line in lines if line.startswith("[gardu]")), files

    return run


@pytest.mark.parametrize("recipe", [PRETRAIN, FINETUNE], ids=["pretrain", "finetune"])
def test_the_same_inputs_are_tokenised_once_and_changed_data_again(prepare, recipe):
    log, files = prepare(recipe)
    assert prepare(recipe, seed=7) == (f"[gardu] {CACHED}\n{log}", files)
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("row 7", "row 8"))
    log, changed = prepare(recipe)
    assert (CACHED in log, changed["tokens"] == files["tokens"]) == (False, False)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (PRETRAIN, {"text_field": "other"}),
        (FINETUNE, {"text_field": "other"}),
        (FINETUNE, {"max_seq_len": 16}),
        (FINETUNE, {"eval_data": "rows.jsonl"}),
    ],
)
def test_an_option_that_changes_the_tokens_is_not_served_the_old_ones(prepare, recipe, changes):
    assert prepare(recipe)[1]["tokens"] != prepare(recipe, **changes)[1]["tokens"]


def test_a_changed_tokenizer_is_not_served_the_old_tokens(prepare):
    before = prepare(PRETRAIN, tokenizer="./mine")[1]
    file = Path("mine/tokenizer.json")
    saved = json.loads(file.read_text())
    vocab = saved["model"]["vocab"]
    vocab["r"], vocab["w"] = vocab["w"], vocab["r"]
    file.write_text(json.dumps(saved))
    assert prepare(PRETRAIN, tokenizer="./mine")[1]["tokens"] != before["tokens"]


def test_damaged_tokens_are_made_again(prepare):
    files = prepare(FINETUNE)[1]
    next(Path("cache").glob("*/tokens")).write_bytes(files["tokens"][:-4])
    log, again = prepare(FINETUNE)
    assert ("tokenised again" in log, again) == (True, files)
    assert CACHED in prepare(FINETUNE)[0]


def test_data_that_changes_while_it_is_read_is_not_cached(prepare, monkeypatch):
    write_tokens = corpus._write_tokens

    def change_and_write(*arguments):
        write_json_lines(Path("rows.jsonl"), ROWS[1:])
        return write_tokens(*arguments)

    monkeypatch.setattr(corpus, "_write_tokens", change_and_write)
    prepare(PRETRAIN)
    assert list(Path("cache").glob("*/tokens")) == []


def test_tokens_that_do_not_fit_are_still_used(prepare, monkeypatch):
    monkeypatch.setenv("GARDU_TOKEN_CACHE_BYTES", "100")
    log, files = prepare(PRETRAIN)
    assert ("there is no room" in log, len(files["tokens"]) > 100) == (True, True)
    assert list(Path("cache").glob("*/tokens")) == []


def test_a_later_job_reuses_a_gangs_tokens(embedded, tmp_path):
    client = embedded.customer()
    write_json_lines(tmp_path / "rows.jsonl", ROWS)
    client.volumes.create("data")
    client.volumes.upload(tmp_path / "rows.jsonl", "data")
    logs = []
    for nodes in 2, 1:
        job = client.submit({"recipe": PRETRAIN | {"data": "data:/rows.jsonl"}, "nodes": nodes})
        logs.append("".join(client.logs(job.id, follow=True)))
        assert client.job(job.id).state == "succeeded", logs[-1]
    assert CACHED in logs[1]
