"""The Markdown files and the source point only at what exists."""

import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.support.processes import ROOT

INDEX = ROOT / "docs/README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
SOURCE_FOLDERS = ("backend", "benchmarks", "deploy", "examples", "migrations", "sdk", "worker")
# A page may give a path from the repository's root or from one of these packages.
PACKAGES = ("backend/gardu_server", "worker/gardu_agent", "worker/gardu_worker", "sdk/gardu")
BASES = [ROOT, *(ROOT / package for package in PACKAGES)]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def links_of(page):
    """Each relative link, as its file and its anchor."""
    for token in inline_tokens(page):
        if token.type in ("link_open", "image"):
            url = urlsplit(token.attrGet("href") or token.attrGet("src"))
            if not url.scheme:
                target = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield target, unquote(url.fragment)


def anchors_of(page):
    """As GitHub makes them."""
    anchors, tokens = set(), tokens_of(page)
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[place + 1].children)
            anchor = slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            repeats = 0
            while anchor in anchors:
                repeats += 1
                anchor = f"{slug}-{repeats}"
            anchors.add(anchor)
    return anchors


def resolves(target, anchor):
    return target.exists() and (not anchor or anchor in anchors_of(target))


def is_source_path(page, text):
    """A capitalised word, as in `providers/NAME.py`, stands for the reader's own."""
    if not re.fullmatch(r"[\w.-]+(/[\w.-]*)+", text) or re.search(r"[A-Z]{2}", text):
        return False
    is_for_developers = page.parent.name == "internals" or page.name == "CONTRIBUTING.md"
    return is_for_developers or text.partition("/")[0] in (*SOURCE_FOLDERS, "docs", "tests")


@each_page
def test_links_resolve(page):
    broken = [f"{file}#{anchor}" for file, anchor in links_of(page) if not resolves(file, anchor)]
    assert not broken


@each_page
def test_source_paths_exist(page):
    texts = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    paths = [text for text in texts if is_source_path(page, text)]
    assert not [path for path in paths if not any((base / path).exists() for base in BASES)]


def test_the_index_has_every_page():
    listed = {target for target, _ in links_of(INDEX)}
    assert not set(ROOT.glob("docs/**/*.md")) - listed - {INDEX}


def test_pages_that_the_source_names_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    broken = []
    for file in [*files, *ROOT.iterdir()]:
        if file.is_file() and file.suffix not in (".pyc", ".md"):
            named = re.findall(r"\b(docs/[\w/.-]+\.md)(?:#([\w-]+))?", file.read_text("latin-1"))
            broken += [(file, path) for path, anchor in named if not resolves(ROOT / path, anchor)]
    assert not broken
