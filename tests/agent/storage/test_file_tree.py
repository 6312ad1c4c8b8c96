import os
from pathlib import Path

import pytest

from gardu_agent.storage import file_tree

FILES = ["a.csv", ".b.csv", "d/a.csv", "d/b.txt", "d/e/a.csv", "f/e/c.csv"]


@pytest.mark.parametrize(
    "pattern", ["*.csv", "*/*", "**/*.csv", "d/**/a.*", "**/e/**/*", "[df]/?/*"]
)
def test_a_pattern_matches_what_pathlib_finds(tmp_path, pattern):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    matched = {tmp_path / n for n in FILES if file_tree.matches(Path(n).parts, Path(pattern).parts)}
    assert matched == set(filter(Path.is_file, tmp_path.glob(pattern))) != set()


def test_a_deep_tree_with_loops_and_read_only_parts_is_walked_once_and_removed(tmp_path):
    (tmp_path / "kept").mkdir(mode=0o500)
    folder = str(tmp_path / "root")
    for _ in range(1200):
        os.mkdir(folder)
        last, folder = folder, f"{folder}/d"
    os.symlink(".", f"{last}/loop")
    os.symlink(tmp_path / "kept", f"{last}/out")
    os.chmod(last, 0o500)
    assert len(list(file_tree.walk(tmp_path / "root"))) == 1201
    file_tree.remove(tmp_path / "root")
    assert [(p.name, p.stat().st_mode & 0o777) for p in tmp_path.iterdir()] == [("kept", 0o500)]
