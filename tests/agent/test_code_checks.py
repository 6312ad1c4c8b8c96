import pytest

from gardu_agent.code_checks import require_scripts
from gardu_agent.staging import StagingError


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
    with pytest.raises(StagingError, match=r"not in the code; write app/src/train\.py"):
        require_scripts(command, code)


@pytest.mark.parametrize(
    "command",
    [
        "python app/src/train.py  # not Train.py",
        "cd app && python src/train.py",
        "cp -r app/src . && python src/train.py",
        "python $GARDU_VOLUME_A/src/train.py",
        "make && python generated.py",
    ],
)
def test_a_command_that_may_work_is_left_to_run(code, command):
    assert require_scripts(command, code) is None
