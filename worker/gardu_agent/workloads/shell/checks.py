"""Refuses, before the meter starts, a command that surely cannot do what it says."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from itertools import islice

from gardu.messages import Message, lines, verbatim
from gardu.spec.job import PLATFORM_VARIABLES
from gardu.spec.sbatch_directives import CLUSTER_VARIABLE
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError, NodeError
from gardu_agent.runtimes.base import host_environment
from gardu_agent.workloads.shell import dependencies, launchers, mistakes, reader, scripts
from gardu_agent.workloads.shell.scripts import Code, Finding, Script
from gardu_agent.workloads.shell.steps import sure_steps
from gardu_agent.workloads.shell.syntax import all_commands, line_at, line_number

_TIMEOUT_SECONDS = 60
_MOST_STEPS = 200  # Of each script, which bounds the work that a command can cause.
_MOST_TESTS, _MOST_TEST_BYTES = 50, 2000
_IN_THE_JOBS_SHELL = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'
_ASK = 'said=$({{ {test}; }} 2>&1) || {{ printf "%s\\n" "$said" "{verdict}"; exit 0; }}'
_MOST_QUOTED = 900
_ALWAYS_SET = {"HOME", "PATH", "PYTHONPATH", "TMPDIR"}


def findings(
    context: AttemptContext, found: list[Script], code: Code, gang: launchers.Gang, source: str
) -> list[Finding]:
    """`found` starts with the command, whose text the job finds in the file `source`."""
    job, runtime = context.assignment, context.node.runtime
    given = job.env | job.secrets
    names = {*given, *PLATFORM_VARIABLES, *_ALWAYS_SET}
    if gang.has_slurm:  # One that is unset would be so under Slurm too.
        names.update(name for script in found for name in re.findall(r"SLURM_\w+", script.text))
    has_hosts_programs = context.image is None and not runtime.is_single_use
    path = host_environment()["PATH"] if has_hosts_programs else ""
    commands = [command for script in found for command in all_commands(script.statements)]
    sees_packages = runtime.hides_gpus or "packages" not in context.mounts
    env = dependencies.JobEnvironment(
        code,
        runtime.is_isolated,
        functions=gang.tools | {one.words[0].text for one in commands if one.kind == "function"},
        can_look_up=sees_packages and not given.keys() & {"PATH", "HOME", "BASH_ENV"},
        surely_has=lambda name: has_hosts_programs and bool(shutil.which(name, path=path)),
    )
    own = found[0]
    results = [Finding(cause, own) for cause in mistakes.in_env(job.env, names)]
    if not own.is_argv:
        if CLUSTER_VARIABLE not in job.env:  # Or `gardu run` has read them.
            results += mistakes.slurm_directives(own, job.nodes, len(job.devices))
        results += mistakes.left_running(own)
        results += [] if env.surely_has("bash") else dependencies.of_bash(own)
    for script, knows_programs in _surely_run(found):
        results += _syntax(script, source, may_lack_bash=not env.surely_has("bash"))
        for step in islice(sure_steps(script, knows_programs=knows_programs), _MOST_STEPS):
            causes = [
                *mistakes.in_step(step, script, names, code),
                *launchers.problems(step, script, gang, code),
            ]
            results += [Finding(cause, script, step.command.start) for cause in causes]
            results += dependencies.of_step(step, script, env)
    return results


def _surely_run(found: list[Script]) -> Iterator[tuple[Script, bool]]:
    """The command, and each script that it is sure to run as uploaded, with `knows_programs`."""
    own, *others = found
    yield own, True
    by_name = {script.name: script for script in others}
    for step in islice(sure_steps(own), _MOST_STEPS):
        word = scripts.script_word(step.command)
        if word is None or word.value is None or step.may_fail:
            continue
        name = os.path.normpath(os.path.join(step.folder or "", word.value))
        may_be_edited = own.text.count(os.path.basename(name)) > 1
        if name in by_name and not may_be_edited:
            yield by_name[name], step.knows_programs and "=" not in own.text[: word.start]


def _syntax(script: Script, source: str, *, may_lack_bash: bool) -> Iterator[Finding]:
    if isinstance(script.trouble, reader.OpenHereDocument):
        cause = Message("agent.indented_here_document")
        yield Finding(cause, script, script.trouble.position)
    # What follows an `exit` may be anything, such as an archive.
    has_a_payload = script.name and re.search(r"(?m)^(exit|exec)\b.*\n+.", script.text)
    may_be_wrong = script.trouble or (may_lack_bash and script.name is None and not script.is_argv)
    if may_be_wrong and not has_a_payload and scripts.is_for_a_shell(script.text):
        options = "${BASH:+-O extglob} " * ("extglob" in script.text)
        test = f'"${{BASH:-/bin/sh}}" {options}-n <{shlex.quote(script.name or source)}'
        yield Finding(Message("agent.shell_syntax"), script, None, test, exit_code=2)


async def require_none(context: AttemptContext, found: list[Finding]) -> None:
    certain = [finding for finding in found if finding.unless is None]
    if certain:
        raise _refusal(context, certain[0], [])
    by_test: dict[str, Finding] = {}
    for finding in found:
        if finding.unless and len(finding.unless.encode()) < _MOST_TEST_BYTES:
            by_test.setdefault(finding.unless, finding)
    if not by_test:
        return
    tests = {f"unmet {number}": test for number, test in enumerate(islice(by_test, _MOST_TESTS))}
    script = "\n".join(_ASK.format(test=test, verdict=verdict) for verdict, test in tests.items())
    command = ["/bin/sh", "-c", _IN_THE_JOBS_SHELL, script]
    result = await context.run_setup(command, {}, _TIMEOUT_SECONDS)
    if result.exit_code != 0:
        raise NodeError(Message("agent.command_not_checked", output=result.tail))
    *output, verdict = result.lines or [""]
    if verdict in tests:
        finding = by_test[tests[verdict]]
        raise _refusal(context, finding, output if finding.position is None else [])


def _refusal(context: AttemptContext, finding: Finding, output: list[str]) -> AttemptError:
    masked = context.masked
    script, position = finding.script, finding.position
    text = masked(script.text)
    number = None if position is None else line_number(script.text, position)
    if named := re.search(r"(?:line|:) (\d+):", "\n".join(output)):
        number = min(int(named[1]), text.rstrip().count("\n") + 1)
    # The cause quotes words of the command, and one of them may be a secret.
    params = {
        name: masked(value)[:_MOST_QUOTED] if isinstance(value, str) else value
        for name, value in finding.cause.params.items()
    }
    parts = [Message("agent.command_refused"), Message(finding.cause.code, **params)]
    parts += [verbatim(f"  {masked(line)[:_MOST_QUOTED]}") for line in output[-3:] if line]
    if number and script.name:
        name, line = masked(script.name), line_at(text, number)
        parts.append(Message("agent.line_of_script", line=number, name=name, text=line))
    elif number:
        parts.append(Message("agent.line_of_command", line=number, text=line_at(text, number)))
    # A missing program keeps the reason and the exit code that it has when it is found out later.
    error = AttemptError("job_failed" if finding.exit_code else "bad_input", lines(*parts))
    error.failure.exit_code = finding.exit_code
    return error
