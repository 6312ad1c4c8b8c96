"""Which files of a job's own folder are outputs."""

import os

import pytest

from gardu import InputError
from gardu.client.transfers import local_names
from gardu.models import Output
from gardu.spec.loading import load_spec
from gardu_agent.storage import outputs
from gardu_agent.storage.workspace import Workspace

UPLOADED = ["train.py", "config.json", "data/rows.csv"]
MADE = ["out/model.pt", "out/logs/run.txt", "best.pt"]
CACHES = [
    *("__pycache__/a.pyc", ".cache/huggingface/x", "hf/models--a--b/blobs/1", ".git/index"),
    *("env/pyvenv.cfg", "env/lib/torch.py", "conda/conda-meta/history", "node_modules/a/b.js"),
    *("target/CACHEDIR.TAG", "target/debug/x", "a.egg-info/PKG-INFO", ".env"),
]


def write(folder, names, text="x"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def workspace(tmp_path):
    made = Workspace(tmp_path / "attempt")
    made.create()
    write(made.work, UPLOADED)
    outputs.snapshot_job_folder(made)
    yield made
    made.remove()


def found(workspace, globs=None):
    notes = []
    return sorted(output.name for output in outputs.find(workspace, globs, notes.append)[0]), notes


def test_what_the_job_made_or_changed_is_kept_bar_caches_and_environments(workspace):
    write(workspace.work, MADE + CACHES)
    write(workspace.work, ["config.json"], "changed")
    names, [note] = found(workspace)
    assert names == sorted([*MADE, "config.json"])
    assert "a cache or an environment: .cache, .env, .git, a.egg-info, conda, env, hf/" in note


def test_a_job_that_changed_nothing_has_no_outputs_and_no_remarks(workspace):
    write(workspace.work, ["__pycache__/train.pyc"])
    assert found(workspace) == ([], [])


@pytest.mark.parametrize(
    ("globs", "chosen"),
    [
        (["*.pt"], ["best.pt", "out/model.pt"]),
        (["./*.pt"], ["best.pt"]),
        (["out"], ["out/logs/run.txt", "out/model.pt"]),
        (["out/"], ["out/logs/run.txt", "out/model.pt"]),
        (["out/**"], ["out/logs/run.txt", "out/model.pt"]),
        (["out/*.pt", "config.json"], ["config.json", "out/model.pt"]),
        (["out", "!logs"], ["out/model.pt"]),
        (["!*.pt"], ["out/logs/run.txt"]),
        ([".cache/huggingface"], [".cache/huggingface/x"]),
        ([], []),
    ],
)
def test_globs_choose(workspace, globs, chosen):
    write(workspace.work, MADE + CACHES)
    write(workspace.output, ["result"])
    assert found(workspace, globs)[0] == sorted([*chosen, "result"])


def test_the_log_names_what_the_globs_passed_over(workspace):
    write(workspace.work, MADE)
    assert found(workspace, ["*.pt"])[1] == [
        "Not collected, as 'outputs' does not choose it: out/logs/run.txt"
    ]


def test_no_file_takes_the_place_of_another(workspace):
    write(workspace.output, ["model.pt", "a/b", "c"])
    write(workspace.work, ["model.pt", "a", "c/d", "work/e"], "other")
    assert found(workspace)[0] == [
        *("a/b", "c", "model.pt", "work/e"),
        *("work_/a", "work_/c/d", "work_/model.pt"),
    ]


def test_a_link_is_followed_only_to_the_jobs_own_files(workspace, tmp_path):
    write(tmp_path, ["credential"])
    write(workspace.work, ["model.pt"])
    os.symlink(tmp_path / "credential", workspace.work / "stolen")
    os.symlink(tmp_path, workspace.work / "folder")
    os.symlink(workspace.work / "model.pt", workspace.output / "final.pt")
    assert found(workspace) == (
        ["final.pt"],
        ["Not collected, as it is not a file of the job's own: folder, stolen"],
    )


@pytest.mark.parametrize("glob", ["/out", "../out", "$GARDU_OUTPUT_DIR/*", "~/x", "*.{pt,bin}"])
def test_a_glob_that_could_match_nothing_is_refused(tmp_path, glob):
    (tmp_path / "job.yaml").write_text(f"command: x\noutputs: ['{glob}']")
    with pytest.raises(InputError, match="outputs"):
        load_spec(tmp_path / "job.yaml")


def test_each_nodes_own_log_does_not_move_the_other_outputs():
    def output(path, rank, sha256, is_from_job_folder):
        facts = {"path": path, "node_rank": rank, "sha256": sha256, "size_bytes": 1}
        return Output(id="out", **facts, is_from_job_folder=is_from_job_folder)

    files = [output("model.pt", 0, "m", False), output("out/shard-1", 1, "s", True)]
    files += [output("train.log", rank, f"l{rank}", True) for rank in (0, 1)]
    assert sorted(local_names(files)) == [
        *("model.pt", "node-0/train.log", "node-1/train.log", "out/shard-1")
    ]
