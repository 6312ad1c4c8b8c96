import pytest

from gardu_agent.code_names import misspelled_script, tidy


@pytest.fixture
def code(tmp_path):
    (tmp_path / "app/src").mkdir(parents=True)
    (tmp_path / "app/src/train.py").touch()
    return tmp_path


@pytest.mark.parametrize(
    "command",
    ["python app/src/Train.py", r"python .\app\src\train.py -v", ["torchrun", "src/train.py"]],
    ids=["case", "backslashes", "one-top-folder"],
)
def test_a_script_that_linux_would_not_find_is_named(code, command):
    assert misspelled_script(command, code)[1] == "app/src/train.py"


@pytest.mark.parametrize(
    "command",
    [
        "python app/src/train.py  # not Train.py",
        "cd app && python src/train.py",
        "cp -r app/src . && python src/train.py",
        "python $GARDU_VOLUME_A/src/train.py",
        "make && python generated.py",
        "env -C app python src/train.py",
        "python -m app.run --config src/train.py",
        "python convert.py \\\n --out app/src/Train.py",
    ],
)
def test_a_command_that_may_work_is_left_to_run(code, command):
    assert misspelled_script(command, code) is None


def test_names_from_a_mac_are_those_that_people_type(tmp_path):
    apart = "e\u0301"
    for name in (
        f"donn{apart}es/{apart}.txt",
        f"caf{apart}.py",
        "._a.jpg",
        "__MACOSX/a",
        ".DS_Store",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    tidy(tmp_path, f"python caf{apart}.py")
    found = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert found == {"données", "données/é.txt", f"caf{apart}.py"}
