import pytest

from gardu_agent.errors import AttemptError
from gardu_agent.workloads.shell.variables import expand_argv, expand_env

OF_GARDU = {"GARDU_OUTPUT_DIR": "/out", "HOME": "/home", "PATH": "/bin", "NODE_RANK": "1"}
OF_THE_IMAGE = {"LD_LIBRARY_PATH": "/cuda", "CFLAGS": "-O2", "OTHER": "image"}


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        ("OUT", "$GARDU_OUTPUT_DIR/model", "/out/model"),
        ("OUT", "${GARDU_OUTPUT_DIR}_${NODE_RANK}", "/out_1"),
        ("OUT", "${GARDU_OUTPUT_DIR:-out}/a", "/out/a"),
        ("HF_HOME", "~/hf", "/home/hf"),
        ("PATH", "$PATH:/x", "/bin:/x"),
        ("PATH", "~/bin:${PATH}:~/sbin", "/home/bin:/bin:/home/sbin"),
        ("LD_LIBRARY_PATH", "/x:$LD_LIBRARY_PATH", "/x:/cuda"),
        ("LD_LIBRARY_PATH", "/x${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}", "/x:/cuda"),
        ("CFLAGS", "$CFLAGS -g", "-O2 -g"),
        ("PYTHONPATH", "$PYTHONPATH:/x", "/x"),
        ("PYTHONPATH", "/x:${PYTHONPATH}", "/x"),
        ("PYTHONPATH", "/x:${PYTHONPATH:-}:$HOME", "/x:/home"),
        ("PYTHONPATH", "${PYTHONPATH:+$PYTHONPATH:}/x", "/x"),
    ],
)
def test_what_gardu_sets_and_what_a_value_extends_is_expanded(name, typed, expected):
    assert expand_env({name: typed}, OF_GARDU, OF_THE_IMAGE) == {name: expected}


@pytest.mark.parametrize(
    "typed",
    [
        *("$GARDU_OUTPUT_DIR_2", "$OTHER", "$B", "$A", "$$HOME", "pa$word$", "${", "$(id)", "$1"),
        *("${HOME%/*}", "~", "a~/b", "~root/a", "$2b$12$abc", "a\\1"),
    ],
)
def test_any_other_text_stays_as_typed(typed):
    assert expand_env({"A": typed, "B": "b"}, OF_GARDU, OF_THE_IMAGE)["A"] == typed
    assert expand_argv(["echo", typed], OF_GARDU) == ["echo", typed]


def test_a_replaced_home_is_the_one_that_other_values_get():
    given = {"CACHE": "~/cache", "HOME": "$GARDU_OUTPUT_DIR/h"}
    assert expand_env(given, OF_GARDU, {}) == {"CACHE": "/out/h/cache", "HOME": "/out/h"}


def test_in_an_argument_with_spaces_a_general_name_is_expanded_only_as_a_path():
    argv = ["make", "say $HOME and $NODE_RANK", "~/my models", "$HOME/my models", "--in=$HOME"]
    expanded = ["make", "say $HOME and 1", "/home/my models", "/home/my models", "--in=/home"]
    assert expand_argv(argv, OF_GARDU) == expanded


def test_values_cannot_multiply_each_other_without_bound():
    with pytest.raises(AttemptError, match="too long"):
        expand_env({"HOME": "x" * 90_000, "A": "$HOME" * 18_000}, OF_GARDU, {})
    with pytest.raises(AttemptError, match="too long"):
        expand_argv(["$HOME"] * 10_000, {"HOME": "x" * 90_000})


def test_a_shells_own_script_is_left_to_it():
    script = "HOME=/x; echo '$NODE_RANK' $HOME"
    argv = ["/bin/bash", "-ec", script, "$HOME"]
    assert expand_argv(argv, OF_GARDU) == ["/bin/bash", "-ec", script, "/home"]
