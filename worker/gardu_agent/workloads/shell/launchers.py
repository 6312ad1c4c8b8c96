"""Recognises launchers, and finds the commands that would not span the job's nodes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath

from gardu.messages import Message
from gardu_agent.workloads.shell.scripts import Code, Script
from gardu_agent.workloads.shell.steps import Step, sure_steps
from gardu_agent.workloads.shell.syntax import Command, Word, whole_number

_PYTHON = re.compile(r"python[\d.]*")
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_PROGRAMS = {"accelerate-launch": "accelerate", "ds": "deepspeed", "mpiexec": "mpirun"}
_NAMES = {"torchrun", "accelerate", "deepspeed", "mpirun"}
_RUNNERS = {"uv", "poetry", "pixi", "pdm", "pipenv", "conda"}  # Each has a `run`, and its own PATH.
_FLAGS = {"standalone", "m", "module", "no_python", "run_path", "multi_gpu", "cpu", "no_ssh"}
_READS_ITS_NODE = re.compile(r"GARDU_SHARD_|GARDU_INPUTS_FILE|NODE_RANK")
_REACHES_OTHER_NODES = re.compile(
    r"(?<![\w-])(ssh|pdsh|srun|mpirun|mpiexec|deepspeed|horovodrun)\b(?![-_])"
)
_MOST_FILES = 2000
_IMPORTS_A_TRAINER = re.compile(r"(?m)^\s*(from|import) (transformers|accelerate|trl)\b")
_MAKES_A_TRAINER = re.compile(r"(?m)^[^#\n]*=\s*[\w.]*(Trainer|Accelerator)\(")
_STARTS_ITS_OWN_RANKS = re.compile(
    r"_launcher\b|\bspawn\b|\bray\b|(WORLD_SIZE|RANK)['\"]?\]? *=[^=]"
)


@dataclass(frozen=True)
class Launch:
    """A launcher's or Python's command line."""

    program: str
    options: dict[str, str | None]  # Named with `_`. None where only the shell knows the value.
    script: Word | None
    passes_the_shim: bool = True


@dataclass(frozen=True)
class Gang:
    nodes: int
    may_work_apart: bool
    shares_gpus: bool  # Other jobs' GPUs are in its reach.
    has_head: bool  # Only node 0 runs the command.
    tools: set[str]  # The programs that Gardu supplies, such as `ssh`.

    @property
    def has_slurm(self) -> bool:
        return "srun" in self.tools


def reaches_other_nodes(scripts: list[Script]) -> bool:
    return any(_REACHES_OTHER_NODES.search(script.text) for script in scripts)


def may_work_apart(scripts: list[Script], env: Mapping[str, str], code: Code, nodes: int) -> bool:
    """Whether the job reads which node it is on, or has another step that spans its nodes."""
    if any(_spans(step.command, scripts[0], nodes) for step in sure_steps(scripts[0])):
        return True
    # To assign the rank, or to hand it to a launcher, is not to share out work by it.
    handed_on = re.compile(r"--(node|machine)[-_]rank[ =]+\S+|NODE_RANK=\S*")
    texts = [*env.values(), *(handed_on.sub("", script.text) for script in scripts)]
    if any(map(_READS_ITS_NODE.search, texts)):
        return True
    programs = islice((name for name in code.names if name.endswith(".py")), _MOST_FILES)
    return any(_READS_ITS_NODE.search(code.text_of(name) or "") for name in programs)


def _spans(command: Command, script: Script, nodes: int) -> bool:
    launch = launch_of(command)
    if launch is None or launch.script is None or _for_one_machine(launch.options, nodes):
        return False
    # What a variable holds may be an option for one machine, such as `--nnodes $N`.
    is_known = None not in (launch.options.get(name, "") for name in ("nnodes", "num_machines"))
    is_known = is_known or ("NNODES" in script.text and "NNODES=" not in script.text)
    is_plain = launch.passes_the_shim and command.argv == command.words
    return is_known and (
        launch.program == "torchrun" or (launch.program == "accelerate" and is_plain)
    )


def launch_of(command: Command) -> Launch | None:
    words = command.argv
    is_on_path = bool(words) and "/" not in words[0].text
    if len(words) > 2 and words[0].text in _RUNNERS and words[1].text == "run":
        starts = (i for i, word in enumerate(words) if word.text in {*_NAMES, "python"})
        words, is_on_path = words[next(starts, 0) :], False
    if not words:
        return None
    name, rest = PurePosixPath(words[0].text.strip("'\"")).name, words[1:]
    if _PYTHON.fullmatch(name):
        while rest and re.fullmatch(r"-[uBOsSEIbqP]+", rest[0].text):
            rest = rest[1:]
        if len(rest) < 2 or rest[0].text != "-m":
            has_script = rest and not rest[0].text.startswith("-")
            return Launch("python", {}, rest[0]) if has_script else None
        is_on_path = is_on_path and name in ("python", "python3")
        name, rest = _MODULES.get(rest[1].text, ""), rest[2:]
        if name == "accelerate" and rest and rest[0].text == "launch":
            rest = rest[1:]
    elif name == "accelerate":
        name, rest = (name if rest and rest[0].text == "launch" else ""), rest[1:]
    name = _PROGRAMS.get(name, name)
    return Launch(name, *_options(rest), is_on_path) if name in _NAMES else None


def _options(words: list[Word]) -> tuple[dict[str, str | None], Word | None]:
    options: dict[str, str | None] = {}
    waiting = None  # The option whose value comes next.
    for word in words:
        if word.text.startswith("-"):
            name, equals, _ = word.text.lstrip("-").partition("=")
            name = name.replace("-", "_")
            options[name] = word.value.partition("=")[2] if word.value else None
            waiting = None if equals or name in _FLAGS or not name else name
        elif waiting and not word.text.endswith(".py"):
            options[waiting], waiting = word.value, None
        else:
            is_a_file = word.text.endswith(".py") and not options.keys() & {"m", "module"}
            return options, word if is_a_file else None
    return options, None


def problems(step: Step, script: Script, gang: Gang, code: Code) -> Iterator[Message]:
    launch = launch_of(step.command)
    if launch is None:
        return
    options, nodes = launch.options, gang.nodes
    asked = whole_number(options.get("nnodes") or options.get("num_machines"))
    if asked and asked > nodes:
        yield Message("agent.too_few_nodes", asked=asked, nodes=nodes)
    if launch.program == "deepspeed" and gang.shares_gpus:
        yield Message("agent.deepspeed_shares_gpus")
    if nodes == 1 or gang.may_work_apart:
        return
    if gang.has_head and launch.program in ("torchrun", "accelerate"):
        yield Message("agent.head_alone", program=launch.program)
    if launch.program in ("deepspeed", "mpirun") and not gang.has_head and "no_ssh" not in options:
        yield Message("agent.launcher_needs_ssh", program=launch.program)
    if option := _for_one_machine(options, nodes):
        yield Message("agent.single_node_option", option=option)
    is_wrapped = step.command.argv != step.command.words
    misses_the_shim = not launch.passes_the_shim or (is_wrapped and not step.knows_programs)
    if launch.program == "accelerate" and misses_the_shim and "num_machines" not in options:
        yield Message("agent.accelerate_alone")
    if launch.program == "python" and launch.script and launch.script.value:
        source = code.text_of(f"{step.folder or '.'}/{launch.script.value}") or ""
        is_a_trainer = _IMPORTS_A_TRAINER.search(source) and _MAKES_A_TRAINER.search(source)
        if is_a_trainer and not _STARTS_ITS_OWN_RANKS.search(source + script.text):
            yield Message("agent.python_alone")


def _for_one_machine(options: Mapping[str, str | None], nodes: int) -> str | None:
    if "standalone" in options:
        return "--standalone"
    for name, value in options.items():
        count = whole_number(value)
        if name in ("nnodes", "num_machines"):
            is_wrong = value == "1:1" or count not in (None, nodes)
        elif name in ("node_rank", "machine_rank"):
            is_wrong = count is not None and options.get("rdzv_backend") in (None, "static")
        elif name == "num_processes":
            is_wrong = count is not None and count % nodes != 0
        else:
            is_address = name in ("master_addr", "main_process_ip", "rdzv_endpoint")
            is_wrong = is_address and bool(re.match(r"localhost|127\.", value or ""))
        if is_wrong:
            return f"--{name} {value}"
    return None
