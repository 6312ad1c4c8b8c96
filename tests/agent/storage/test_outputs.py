"""Which files of a job's own folder are outputs."""

import os
from threading import Event

import pytest

from gardu import InputError
from gardu.files.output_layout import arrange
from gardu.models import Entry
from gardu.spec.loading import load_spec
from gardu_agent.storage import outputs
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.safe_folder import SafeFolder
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


def arranged(files):
    """Each is a stored path and a checksum."""
    return sorted(arrange(Entry(path, "file", 1, 0, 0, None, [sha256]) for path, sha256 in files))


def found(workspace, globs=None):
    selection, folder = outputs.OutputSelection(workspace, globs), SafeFolder(workspace.files)
    selection.tidy()
    mirror = Mirror(None, "", folder, workspace.root / "index", Event(), "", selection=selection)
    paths = [path for some in mirror.differences() for path in some]
    files = [(f"0/{path}", path) for path in paths if not (folder.root / path).is_dir()]
    return arranged(files), list(selection.remarks(mirror.left_out))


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
        ["final.pt", "model.pt"],
        ["Not collected, as it is not a file of the job's own: folder, stolen"],
    )
    assert not (workspace.output / "final.pt").is_symlink()


@pytest.mark.parametrize("glob", ["/out", "../out", "$GARDU_OUTPUT_DIR/*", "~/x", "*.{pt,bin}"])
def test_a_glob_that_could_match_nothing_is_refused(tmp_path, glob):
    (tmp_path / "job.yaml").write_text(f"command: x\noutputs: ['{glob}']")
    with pytest.raises(InputError, match="outputs"):
        load_spec(tmp_path / "job.yaml")


def test_each_nodes_own_log_does_not_move_the_other_outputs():
    files = [("0/output/model.pt", "m"), ("1/work/out/shard-1", "s")]
    files += [(f"{rank}/work/train.log", f"l{rank}") for rank in (0, 1)]
    assert arranged(files) == ["model.pt", "node-0/train.log", "node-1/train.log", "out/shard-1"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([(0, "a", "x"), (1, "b", "y"), (1, "a", "x")], ["a", "b"]),
        ([(0, "a", "x"), (1, "a", "y")], ["node-0/a", "node-1/a"]),
        ([(0, "a", "x"), (1, "a/b", "y")], ["node-0/a", "node-1/a/b"]),
    ],
)
def test_no_nodes_output_overwrites_anothers(files, expected):
    assert arranged((f"{rank}/output/{path}", sha256) for rank, path, sha256 in files) == expected
