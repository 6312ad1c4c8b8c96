"""Runs the commands in the customers' and operators' guides, as a reader would type them.

A page's `sh` and `python` blocks run in order, in one shell, in a folder with a copy of examples/.
Each page has a new organisation, `$ORG_ID`. A customers' page uses its key, `$CUSTOMER_KEY`. An
operators' page uses `$ADMIN_KEY`, and has `GARDU_DATA_DIR`. All pages share one platform.

    ```yaml title="job.yaml"     A block with a title is written to that file, and is not run.
    ```text output               The block before it must print these lines. `…` matches any
                                 text, and so does a word with a digit in it.
    <!-- not run: REASON -->     The next block cannot run here.
    <!-- not a spec: REASON -->  The next YAML block is not a job, an endpoint or a pool.
    <!-- setup: COMMANDS -->     Runs unseen, such as the admin's part of a customer's task.

Whether or not a block runs, its `gardu` commands and options must exist, its Python must compile,
and its YAML must load: as a pool if it has `provider`, an endpoint if it has `model` or
`health_path`, else a job.
"""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from gardu.cli.tree import build
from gardu.spec.loading import given_in, load_endpoint, load_pool, load_spec
from tests.support import warm
from tests.support.processes import ROOT, Service, clean_env, program
from tests.support.stacks import Embedded

PAGES = sorted([*ROOT.glob("docs/customers/*.md"), *ROOT.glob("docs/operators/*.md")])
# All that is on a page's PATH, so that a block which lacks its mark cannot change this machine.
PROGRAMS = ("cat", "cp", "curl", "date", "grep", "gzip", "head", "jq", "ls", "mkdir", "tail", "tar")
PAGE_TIMEOUT_SECONDS = 600
COMMENT = re.compile(r"<!--\s*(not run|not a spec|setup):\s*(\S.*?)\s*-->", re.DOTALL)

# test_both_quick_starts_give_the_same_commands shows that the English page runs them.
TRANSLATION = ROOT / "docs/customers/quick-start.id.md"


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda p: f"{p.parent.name}/{p.stem}")


@dataclass
class Block:
    line: int
    language: str
    text: str
    title: str | None = None
    mark: str | None = None
    output: str = ""

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.title and not self.mark


def blocks_of(page):
    blocks, mark = [], None
    for token in MarkdownIt().parse(page.read_text()):
        comment = COMMENT.match(token.content.strip()) if token.type == "html_block" else None
        if comment and comment[1] == "setup":
            blocks.append(Block(token.map[0] + 1, "sh", comment[2]))
        elif token.type == "fence" and token.info == "text output":
            blocks[-1].output = token.content
        elif token.type == "fence":
            title = re.search(r'title="(.+)"', token.info)
            language = token.info.partition(" ")[0]
            blocks.append(
                Block(token.map[0] + 1, language, token.content, title and title[1], mark)
            )
        mark = comment[1] if comment and comment[1] != "setup" else None
    return blocks


def gardu_commands(script):
    """The words after each `gardu` that begins a command."""
    start = r"(?:^|\$\(|[|;&]|\bsudo|\bdo)\s*(?:\w+=\S*\s+)*gardu +(?=(.*))"
    for rest in re.findall(start, script.replace("\\\n", " "), re.MULTILINE):
        lexer = shlex.shlex(rest, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = []
        for word in lexer:
            if word == "--" or word[:1] in set("|;&<>)"):
                break
            words.append(word)
        yield words


def unknown_words(command, words):
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return words[:1]
        command, words = command.commands[words[0]], words[1:]
    known = {name for param in command.params for name in (*param.opts, *param.secondary_opts)}
    options = [word.partition("=")[0] for word in words if re.match("--?[a-z]", word)]
    return [option for option in options if option not in {*known, "--help"}]


def missing_lines(expected, printed):
    printed = " ".join(printed.split())
    missing = []
    for line in expected.splitlines():
        words = (".*" if re.search(r"\d|…", word) else re.escape(word) for word in line.split())
        if not re.search(" ?".join(words), printed):
            missing.append(line)
    return missing


def as_shell(block):
    if block.title:
        path = Path(block.title)
        return f"mkdir -p {path.parent}; cat >{path} <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK"
    if block.language == "python":
        return f"python - <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK"
    return block.text


@pytest.fixture(scope="module")
def command_tree():
    return typer.main.get_command(build())


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    # A loaded machine must not make a node look lost, and no page depends on the network.
    settings = {"node_dead_seconds": 300, "hub_url": "none"}
    with Embedded(tmp_path_factory.mktemp("platform"), **settings) as stack:
        yield stack
        stack.assert_sound()


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name in PROGRAMS:
        (folder / name).symlink_to(program(name, name))
    for name, arguments in ("python", ""), ("gardu", "-m gardu"):
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@each_of(PAGES)
def test_commands_exist_and_specs_load(page, command_tree, tmp_path):
    blocks = blocks_of(page)
    for block in blocks:
        if block.title:
            (tmp_path / block.title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / block.title).write_text(block.text)
    for block in blocks:
        if block.language == "sh":
            for words in gardu_commands(block.text):
                assert not unknown_words(command_tree, words), f"{page}:{block.line}"
        elif block.language == "python":
            compile(block.text, f"{page}:{block.line}", "exec")
        elif block.language == "yaml" and block.mark != "not a spec":
            keys = given_in(block.text)
            load = load_endpoint if keys.keys() & {"model", "health_path"} else load_spec
            file = tmp_path / (block.title or f"line-{block.line}.yaml")
            file.write_text(block.text)
            (load_pool if "provider" in keys else load)(file)


@each_of([page for page in PAGES if page != TRANSLATION])
@pytest.mark.timeout(PAGE_TIMEOUT_SECONDS + 120)
def test_the_page_runs(page, platform, programs, tmp_path):
    blocks = [block for block in blocks_of(page) if block.runs or block.title]
    for block in blocks:
        is_local = not (block.runs and re.search("(https?|s3)://", block.text))
        assert is_local, f"{page}:{block.line} names a server: use $GARDU_URL, or mark it"
    folder = tmp_path / "work"
    shutil.copytree(ROOT / "examples", folder / "examples")
    customer = platform.customer()
    env = clean_env(PATH=programs, HOME=tmp_path, XDG_CONFIG_HOME=tmp_path, ORG_ID=customer.org_id)
    env |= {"CUSTOMER_KEY": customer.key, "ADMIN_KEY": platform.admin_key}
    env |= {"GARDU_URL": platform.url, "GARDU_API_KEY": customer.key}
    is_for_operators = page.parent.name == "operators"
    env |= (warm.SERVER if is_for_operators else warm.CLI).job_env()
    if is_for_operators:
        env |= {"GARDU_API_KEY": platform.admin_key, "GARDU_DATA_DIR": str(platform.data_dir)}

    logs = {block.line: tmp_path / f"line-{block.line}.log" for block in blocks}
    script = "".join(f"exec >{logs[b.line]} 2>&1\n{as_shell(b)}\n" for b in blocks)
    bash = [program("bash", "bash"), "-euo", "pipefail", "-c", script]
    shell = Service(bash, tmp_path / "shell.log", env=env, cwd=folder)
    try:
        with suppress(subprocess.TimeoutExpired):
            shell.process.wait(PAGE_TIMEOUT_SECONDS)
    finally:
        status = shell.stop()

    printed = {line: log.read_text() for line, log in logs.items() if log.exists()}
    last = max(printed, default=0)
    assert status == 0, f"{page}:{last} failed:\n{printed.get(last, shell.log_file.read_text())}"
    for block in blocks:
        missing = missing_lines(block.output, printed[block.line])
        assert not missing, f"{page}:{block.line} printed:\n{printed[block.line]}"


def test_both_quick_starts_give_the_same_commands():
    def steps_of(page):
        return [
            (b.language, b.title, b.runs, re.sub(r" *#.*", "", b.text), b.output)
            for b in blocks_of(page)
        ]

    assert steps_of(TRANSLATION) == steps_of(ROOT / "docs/customers/quick-start.md")


@pytest.mark.parametrize(
    ("script", "unknown"),
    [
        ("gardu run job.yaml -d --gpus=2 -- --lr 3  # --remark", []),
        ("gardu admin pool aply pool.yaml", ["aply"]),
        ('JOB="$(gardu run job.yaml \\\n  --detatch | jq -r .id)"', ["--detatch"]),
        ("gardu ps && GARDU_URL=x gardu wallet --all", ["--all"]),
    ],
)
def test_a_wrong_command_or_option_is_found(command_tree, script, unknown):
    found = [unknown_words(command_tree, words) for words in gardu_commands(script)]
    assert [word for words in found for word in words] == unknown


def test_output_may_differ_only_in_figures_and_spacing():
    expected = "job_1f succeeded\nPaid … in all\njob_1f failed"
    assert missing_lines(expected, "job_2e   succeeded\nPaid a lot in all") == ["job_1f failed"]
