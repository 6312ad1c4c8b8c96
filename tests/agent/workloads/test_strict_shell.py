"""A command's lines under each shell that an image may have."""

import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from gardu_agent.workloads.shell import reader
from gardu_agent.workloads.shell.strict import strict

SHELLS = {"bash": ["bash"], "dash": ["dash"], "busybox": ["busybox", "sh"]}
FLOOD = "python -S -c 'while True: print(1)'"
CRASH = "python -S -c 'print(1); raise SystemExit(3)'"

# The script, its exit code, the lines that it is said to fail at, and its output.
ANY_SHELL = {
    "first-failure": ("echo a\nbad\necho done", 3, [2], "a"),
    "same-line": ("cd missing; echo done", 2, [1], ""),
    "pipeline": ("echo a\nbad | tee log\necho done", 3, [2], "a"),
    "long-pipeline": ("echo a | bad | cat\necho done > log", 3, [1], ""),
    "pipelines-reader": ("echo a | bad\necho done", 3, [1], ""),
    "group-in-a-pipeline": ("{ bad; echo on; } 2>&1 | tee log\necho done", 3, [1], ""),
    "opted-out": ("set +e\nbad\necho $?\nbad | cat\nbad && echo no\necho done", 0, [], "3 done"),
    "opted-in-again": ("set +e\nbad\nset -e\nbad\necho done", 3, [4], ""),
    "opted-out-last-line": ("set +e\nbad\nbad", 3, [3], ""),
    "no-pipefail": ("set +o pipefail\nbad | cat\necho done", 0, [], "done"),
    "strict-mode": ("set -euo pipefail\nyes | head -1 &\nwait\nbad | cat", 3, [4], "y"),
    "closed-pipe": ("yes | head -1\nyes | cat | head -1\necho done", 0, [], "y y done"),
    "closed-pipe-builtin": ("while :; do echo y; done | head -1", 0, [], "y"),
    "closed-pipe-captured": ("a=$(yes | head -1) b=`yes | head -1`\necho $a$b", 0, [], "yy"),
    "closed-pipe-condition": ("if yes | grep -q y; then echo found; fi", 0, [], "found"),
    "closed-pipe-python": (f"{FLOOD} | head -1\n{FLOOD} | tee log | head -1", 0, [], "1 1"),
    "crash-before-head": (f"{CRASH} | head -1\necho done", 3, [1], "1"),
    "and-list": ("bad && echo no\necho done", 3, [1], ""),
    "and-list-continued": ("true && \\\n  bad &&\n  echo no\necho done", 3, [2], ""),
    "and-list-piped": ("cd . && bad 2>&1 | tee log && echo no\necho done", 3, [1], ""),
    "and-list-keeps-cd": ("mkdir d && cd d && echo a 2>&1 | cat\nbasename $PWD", 0, [], "a d"),
    "condition": ("[ a = b ] && echo no\ngrep -q x /dev/null && bad\necho done", 0, [], "done"),
    "steps-after-a-condition": ("[ a = a ] && bad && echo no\necho done", 3, [1], ""),
    "probes": (
        "ls x 2>&- && bad\nbad >/dev/null 2>&1 && bad\n{ [ -f x ]; } && bad\nfalse && bad\necho a",
        0,
        [],
        "a",
    ),
    "silenced-step": ("bad install >/dev/null && echo no\necho done", 3, [1], ""),
    "step-before-a-listing": ("bad && ls\necho done", 3, [1], ""),
    "retry-with-a-remark": ("for n in 1; do bad && { echo no; break; }; done; echo a", 0, [], "a"),
    "and-list-in-a-subshell": ("(bad && echo no)\necho done", 3, [1], ""),
    "wait-after-kill-9": ("sleep 5 &\nkill -9 $!\nwait\necho done", 0, [], "done"),
    "wait-after-kill-0": ("{ sleep 0.1; bad; } &\nkill -0 $! || :\nwait\necho done", 3, [1], ""),
    "switch": ("ON=false\n$ON && bad\necho done", 0, [], "done"),
    "predicate": ("is_a() { [ $1 = a ]; }\nis_a b && bad\necho done", 0, [], "done"),
    "retry-loop": ("for n in 1 2; do bad && break; echo $n; done", 0, [], "1 2"),
    "handled": ("bad || echo $?\nbad && echo no || echo a\n! bad\necho $?", 0, [], "3 a 0"),
    "handled-function": ("f() { bad && echo no; echo on; }\nf || echo no", 0, [], "on"),
    "status-survives": ("[ a = b ] && echo no\necho $?", 0, [], "1"),
    "exit": ("echo a\nexit 7\necho done", 7, [2], "a"),
    "exec": ("echo a\nexec bad\necho done", 3, [2], "a"),
    "loop": ("for n in 1 2; do\n  echo $n\n  bad\ndone", 3, [3], "1"),
    "case": ("case a in\n  (b|c) echo no;;\n  a) echo a\n  bad ;;\nesac", 3, [4], "a"),
    "function": ("f() {\n  bad\n  echo no\n}\nf\necho done", 3, [2, 5], ""),
    "after-a-function": ("f() {\n  true\n}\nf && bad", 3, [4], ""),
    "subshell": ("(\n  cd .\n  bad\n  echo no\n)\necho done", 3, [3], ""),
    "substitution": ("a=$(bad)\necho done", 3, [1], ""),
    "exit-handler": ("f() {\n  echo $?\n}\ntrap f EXIT\nbad\necho done", 3, [5], "3"),
    "here-document": ("cat <<E\na | b && c\n E\nE\nbad", 3, [5], "a | b && c E"),
    "here-document-piped": ("sh <<'E' 2>&1 | tee log\nexit 4\nE\necho done", 4, [1], ""),
    "here-document-listed": ("sh <<-E && echo no\n\texit 4\n\tE\necho done", 4, [1], ""),
    "here-document-captured": ("a=$(cat <<E | cat\n)\nE\n)\necho $a", 0, [], ")"),
    "quoted": ("echo 'a | b' \"c; $(echo ')')\" d\\;e f#g # h | i", 0, [], "a | b c; ) d;e f#g"),
    "continued": ("echo a \\\n  b\nbad \\\n  --flag", 3, [3], "a b"),
    "wait": ("bad &\ntrue &\nsleep 0.05\nwait\necho done", 3, [1], ""),
    "wait-lets-all-end": ("bad &\n{ sleep 0.05; echo a; } &\nwait", 3, [1], "a"),
    "wait-for-several": ("bad & a=$!\ntrue & b=$!\nwait $a $b\necho done", 3, [1], ""),
    "wait-for-a-pipeline": ("true\nbad | cat &\nwait\necho done", 3, [2], ""),
    "wait-for-no-program": ("absent &\nwait\necho done", 127, [1], ""),
    "wait-handled": ("bad &\nwait $! || echo $?\nwait\necho done", 0, [], "3 done"),
    "wait-after-kill": ("sleep 5 &\nsleep 0.1\nkill $!\nwait\necho done", 0, [], "done"),
    "wait-in-a-subshell": ("bad &\n(true & wait)\necho done", 0, [], "done"),
    "source": ("echo A=a > vars\nsource vars\necho $A", 0, [], "a"),
    "no-break-space": ("printf '[%s]' a\u00a0b; true", 0, [], "[a\u00a0b]"),
}
BASH = {
    "arrays": (
        "a=(1 '2 )' # c\n 3)\n[[ ${#a[@]} =~ ^(3|4)$ && a < b ]] && echo 3\nbad",
        3,
        [4],
        "3",
    ),
    "arithmetic": ("for ((n=0; n<2; n++)); do ((n > 0)) && echo $((n<<1)); done; true", 0, [], "2"),
    "pipestatus": ("set +e +o pipefail\nbad | cat\nexit ${PIPESTATUS[0]}", 3, [2], ""),
    "exported-function": ("f() { cd . && echo a | cat; }\nexport -f f\nbash -c f", 0, [], "a"),
    "error-handler": ("set -E; trap 'echo e; exit 9' ERR\nyes | head -1\nbad | cat", 9, [3], "y e"),
    "subshells-pid": ("(cd . && sh -c 'echo $$ >pid') &\nwait\n[ $! = $(<pid) ]", 0, [], ""),
    "wait-for-any-failure": ("bad &\nsleep 0.1\nwait -n\necho done", 3, [1], ""),
    "last-argument": ("mkdir d && cd $_\nbasename $PWD", 0, [], "d"),
    "process-substitution": ("cat <(echo a) |& cat\ntime { bad; }", 3, [2], "a"),
    "wait-for-any": (
        "true &\nsleep 0.1\nwait -n\nsleep 1 >&- 2>&- &\ndisown $!\nwait\necho done",
        0,
        [],
        "done",
    ),
}


def run(shell, text, folder):
    if not shutil.which(SHELLS[shell][0]):
        pytest.skip(f"{shell} is not installed")
    (folder / "bad").write_text("#!/bin/sh\nexit 3\n")
    (folder / "bad").chmod(0o755)
    functions = files("gardu_agent.workloads.shell") / "strict.sh"
    start = f'_gardu_files={folder}/x; . {functions}; eval "$1"'
    done = subprocess.run(
        [*SHELLS[shell], "-c", start, "command", strict(text, reader.read(text))],
        cwd=folder,
        env={"PATH": f"{folder}:{Path(sys.executable).parent}:{os.defpath}"},
        capture_output=True,
        text=True,
        timeout=30,
    )
    lines = map(int, (folder / "x-line").read_text().split() if done.returncode else ())
    return done, list(dict.fromkeys(lines))


@pytest.mark.parametrize(
    ("shell", "case"),
    [(shell, case) for shell in SHELLS for case in ANY_SHELL] + [("bash", case) for case in BASH],
)
def test_a_script_stops_at_its_first_failure_and_at_nothing_else(shell, case, tmp_path):
    text, exit_code, lines, output = (ANY_SHELL | BASH)[case]
    if (shell, case) == ("bash", "same-line"):
        exit_code = 1
    done, failed_at = run(shell, text, tmp_path)
    printed = " ".join(done.stdout.replace("\n", " ").split(" ")).replace("  ", " ").strip()
    assert (done.returncode, failed_at, printed) == (exit_code, lines, output), done.stderr


@pytest.mark.parametrize("shell", SHELLS)
def test_a_handler_of_sigterm_runs_to_its_end_and_is_heard(shell, tmp_path):
    handler = "kill $a; wait $a; echo saved >&2; exit 0"
    text = f"trap '{handler}' TERM\nsleep 20 & a=$!\n{{ sleep 0.1; kill $$; }} &\nwait"
    done, _ = run(shell, text, tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-1:]) == (0, ["saved"])


def test_tracing_shows_only_the_scripts_own_commands(tmp_path):
    done, _ = run("bash", "set -x\ntrue && echo a | cat &\nwait", tmp_path)
    traced = {line.lstrip("+ ") for line in done.stderr.splitlines()}
    assert traced == {"true", "echo a", "cat", "wait"}


@pytest.mark.parametrize(
    "text",
    [
        *("if true; then echo", "echo 'a", 'echo "$(a"', "a | | b", "fi", "a &&", "a )", "f() {"),
        *("for a in b; echo; done", "cat <<E\na\n  E\nb", "$(" * 5000, "$((" * 40 + "a) )" * 40),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_script_is_not_edited(text):
    with pytest.raises(reader.Unreadable):
        reader.read(text)
