"""`python`, `setup` and a `uv.lock`, as people write them."""

import pytest

from gardu.errors import InputError
from gardu.spec.loading import build_spec, load_spec

LOCK = 'version = 1\n[[package]]\nname = "mine"\nsource = { virtual = "." }\n'


@pytest.fixture
def load(tmp_path):
    def go(text):
        (tmp_path / "job.yaml").write_text(f"command: x\n{text}")
        return load_spec(tmp_path / "job.yaml")

    return go


@pytest.mark.parametrize(
    ("typed", "meant"), [("3.10", "3.10"), ('"3.12.1"', "3.12.1"), ("python3.9", "3.9"), ("", None)]
)
def test_a_python_version_is_read_as_typed(load, typed, meant):
    assert load(f"python: {typed}").python == meant


@pytest.mark.parametrize("given", [3.10, "3", "2.7", ">=3.11", ["3.12"]], ids=str)
def test_what_is_no_python_version_is_refused(given):
    with pytest.raises(InputError, match=r"python: must be a version from 3\.8 on"):
        build_spec({"command": "x", "python": given})


@pytest.mark.parametrize("typed", ["[make, ./configure -q]", "|-\n  make\n  ./configure -q"])
def test_a_setup_is_a_block_or_a_list_of_lines(load, typed):
    assert load(f"setup: {typed}").setup == "make\n./configure -q"


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("cp a ${GARDU_VOLUME_DATA}/", r"has no \$GARDU_VOLUME_DATA"),
        (">\n  pip install a\n  python fetch.py", "python fetch.py"),
    ],
)
def test_a_setup_that_cannot_do_what_it_says_is_refused(load, typed, problem):
    with pytest.raises(InputError, match=f"line 2: setup: .*{problem}"):
        load(f"setup: {typed}")


def test_a_project_is_left_for_uv_only_if_it_has_a_lock(load, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "mine"\ndependencies = ["tqdm"]')
    assert load("requirements: pyproject.toml").requirements == ["tqdm"]
    with pytest.raises(InputError, match=r"uv\.lock cannot be read"):
        load("requirements: uv.lock")
    (tmp_path / "uv.lock").write_text(LOCK)
    assert load("requirements: pyproject.toml").requirements == ["./pyproject.toml"]
    assert load("requirements: uv.lock[a]").requirements == ["./uv.lock[a]"]
    assert load("").requirements == []
    (tmp_path / "src").mkdir()
    assert load("requirements: pyproject.toml\ncode: src").requirements == ["tqdm"]
    with pytest.raises(InputError, match="outside"):
        load("requirements: uv.lock\ncode: src")
    (tmp_path / "uv.lock").write_text(f"<<<<<<< HEAD\n{LOCK}")
    with pytest.raises(InputError, match=r"uv\.lock cannot be read"):
        load("requirements: uv.lock")
