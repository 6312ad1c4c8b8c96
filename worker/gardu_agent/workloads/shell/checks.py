"""Refuses, before the meter starts, a command that surely cannot do what it says."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from itertools import islice

from gardu.spec.job import PLATFORM_VARIABLES
from gardu_agent import context
from gardu_agent.attempts.staging import StagingError
from gardu_agent.runtimes.base import Mount
from gardu_agent.runtimes.process import host_environment
from gardu_agent.supervisor.client import masks_of
from gardu_agent.supervisor.masking import Masker
from gardu_agent.workloads.shell import dependencies, launchers, mistakes, reader, scripts
from gardu_agent.workloads.shell.finding import Finding, Unrunnable
from gardu_agent.workloads.shell.scripts import Code, Script
from gardu_agent.workloads.shell.steps import sure_steps
from gardu_agent.workloads.shell.syntax import all_commands, line_at, line_number

_TIMEOUT_SECONDS = 60
_MOST_STEPS = 200  # Of each script, which bounds the work that a command can cause.
_MOST_TESTS, _MOST_TEST_BYTES = 50, 2000
_IN_THE_JOBS_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'
_ASK = 'said=$({{ {test}; }} 2>&1) || {{ printf "%s\\n" "$said" "{verdict}"; exit 0; }}'
_ALWAYS_SET = {"HOME", "PATH", "PYTHONPATH", "TMPDIR"}


def findings(
    helper: context.Chores, found: list[Script], code: Code, gang: launchers.Gang, source: str
) -> list[Finding]:
    """`found` starts with the command, whose text the job finds in the file `source`."""
    job, runtime = helper.assignment, helper.node.runtime
    given = job.env | job.secrets
    names = {*given, *PLATFORM_VARIABLES, *_ALWAYS_SET}
    has_hosts_programs = helper.image is None and not runtime.is_single_use
    path = host_environment()["PATH"] if has_hosts_programs else ""
    commands = [command for script in found for command in all_commands(script.statements)]
    sees_packages = runtime.hides_gpus or not job.requirements
    around = dependencies.Surroundings(
        code,
        runtime.is_isolated,
        functions={command.words[0].text for command in commands if command.kind == "function"},
        can_look_up=sees_packages and not given.keys() & {"PATH", "HOME", "BASH_ENV"},
        surely_has=lambda name: has_hosts_programs and bool(shutil.which(name, path=path)),
    )
    own = found[0]
    results = [Finding(cause, own) for cause in mistakes.in_env(job.env, names)]
    if not own.is_argv:
        results += mistakes.slurm_directives(own, job.nodes, len(job.devices))
        results += mistakes.left_running(own)
        results += [] if around.surely_has("bash") else dependencies.of_bash(own)
    for script, knows_programs in _surely_run(found):
        results += _syntax(script, source, may_lack_bash=not around.surely_has("bash"))
        for step in islice(sure_steps(script, knows_programs=knows_programs), _MOST_STEPS):
            causes = [
                *mistakes.in_step(step, script, names, code),
                *launchers.problems(step, script, gang, code),
            ]
            results += [Finding(cause, script, step.command.start) for cause in causes]
            results += dependencies.of_step(step, script, around)
    return results


def _surely_run(found: list[Script]) -> Iterator[tuple[Script, bool]]:
    """The command, and each script that it is sure to run as uploaded, with `knows_programs`."""
    own, *others = found
    yield own, True
    by_name = {script.name: script for script in others}
    for step in islice(sure_steps(own), _MOST_STEPS):
        word = scripts.script_word(step.command)
        if word is None or word.value is None or step.is_asked:
            continue
        name = os.path.normpath(os.path.join(step.folder or "", word.value))
        may_be_edited = own.text.count(os.path.basename(name)) > 1
        if name in by_name and not may_be_edited:
            yield by_name[name], step.knows_programs and "=" not in own.text[: word.start]


def _syntax(script: Script, source: str, *, may_lack_bash: bool) -> Iterator[Finding]:
    if isinstance(script.trouble, reader.OpenHereDocument):
        cause = Unrunnable("The word that ends a here-document must stand alone, not indented.")
        yield Finding(cause, script, script.trouble.position)
    # What follows an `exit` may be anything, such as an archive.
    has_a_payload = script.name and re.search(r"(?m)^(exit|exec)\b.*\n+.", script.text)
    may_be_wrong = script.trouble or (may_lack_bash and script.name is None and not script.is_argv)
    if may_be_wrong and not has_a_payload and scripts.is_for_a_shell(script.text):
        options = "${BASH:+-O extglob} " * ("extglob" in script.text)
        test = f'"${{BASH:-/bin/sh}}" {options}-n <{shlex.quote(script.name or source)}'
        yield Finding(Unrunnable("The shell cannot read it."), script, None, test, exit_code=2)


async def require_none(
    helper: context.Chores, found: list[Finding], mounts: dict[str, Mount]
) -> None:
    certain = [finding for finding in found if finding.unless is None]
    if certain:
        raise _refusal(helper, certain[0], [])
    by_test: dict[str, Finding] = {}
    for finding in found:
        if finding.unless and len(finding.unless.encode()) < _MOST_TEST_BYTES:
            by_test.setdefault(finding.unless, finding)
    if not by_test:
        return
    tests = {f"unmet {number}": test for number, test in enumerate(islice(by_test, _MOST_TESTS))}
    lines = [_ASK.format(test=test, verdict=verdict) for verdict, test in tests.items()]
    if not helper.node.runtime.hides_gpus:  # So no program of the customer's may run yet.
        mounts = {name: mount for name, mount in mounts.items() if name != "packages"}
    command = ["/bin/sh", "-c", _IN_THE_JOBS_SHELL, "\n".join(lines)]
    result = await helper.run(command, mounts, {}, _TIMEOUT_SECONDS)
    if result.exit_code != 0:
        message = f"the command could not be checked.{result.tail}"
        raise StagingError("node_error", message, platform_fault=True)
    *said, verdict = result.lines or [""]
    if verdict in tests:
        finding = by_test[tests[verdict]]
        raise _refusal(helper, finding, said if finding.position is None else [])


def _refusal(helper: context.Chores, finding: Finding, said: list[str]) -> StagingError:
    masker = Masker(masks_of(helper.assignment))
    script, position = finding.script, finding.position
    text = masker.whole(script.text.encode()).decode(errors="replace")
    number = None if position is None else line_number(script.text, position)
    if named := re.search(r"(?:line|:) (\d+):", "\n".join(said)):
        number = min(int(named[1]), text.rstrip().count("\n") + 1)
    lines = ["the command was refused, and nothing was charged.", str(finding.cause)]
    lines += [f"  {line}" for line in said[-3:] if line]
    if number and script.name:
        lines.append(f"Line {number} of {script.name}: {line_at(text, number)}")
    elif number:
        lines.append(f"Line {number} of the command: {line_at(text, number)}")
    masked = masker.whole("\n".join(lines).encode(errors="replace")).decode(errors="replace")
    message = "\n".join(line[:1000] for line in masked.split("\n")[:7])
    # A missing program keeps the reason and the exit code that it has when it is found out later.
    error = StagingError(
        "job_failed" if finding.exit_code else "bad_input", message.replace("\0", "")
    )
    error.failure = error.failure.model_copy(update={"exit_code": finding.exit_code})
    return error
