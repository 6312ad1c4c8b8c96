"""Finds an attempt's outputs: all in `GARDU_OUTPUT_DIR`, and what it made in its own folder."""

import json
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gardu_agent.storage import file_tree
from gardu_agent.storage.workspace import INSIDE, Workspace

_CACHES = (
    *("__pycache__", "*.pyc", "*.egg-info", ".cache", ".*_cache", ".ipynb_checkpoints"),
    *(".git", ".hg", ".triton", ".nv", "torch_extensions", "models--*", "datasets--*", ".locks"),
)
_ENVIRONMENTS = "site-packages", "node_modules", ".tox", ".env", ".netrc", ".ssh", ".aws"
# A folder that holds one of these is a cache or an environment, whatever its name.
_MARKERS = "CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"
_MOST_NAMED = 10


class Output(NamedTuple):
    is_from_job_folder: bool
    size_bytes: int
    name: str
    file: Path


def snapshot_job_folder(workspace: Workspace) -> None:
    """Note what the folder holds before the command starts."""
    signatures = {entry.path: _signature(entry) for entry in _files(workspace.work, [])}
    workspace.snapshot_file.write_text(json.dumps(signatures))


def find(
    workspace: Workspace, globs: Sequence[str] | None, note: Callable[[str], None]
) -> tuple[list[Output], list[str]]:
    """The outputs, in an order in which a limit leaves the fewest behind, and the unreadable."""
    strays: list[str] = []
    unreadable: list[str] = []
    entries = _files(workspace.output, unreadable)
    found = list(_resolved(workspace, workspace.output, entries, strays))
    if globs != []:
        collected = {output.file for output in found}
        chosen = _in_job_folder(workspace, globs, note, unreadable)
        made = _resolved(workspace, workspace.work, chosen, strays)
        new = [output for output in made if output.file not in collected]
        found += _without_clashes(found, new)
    if strays:
        note(f"Not collected, as it is not a file of the job's own: {_first_names(strays)}")
    return sorted(found), unreadable


def _files(
    folder: Path,
    unreadable: list[str],
    is_left_out: Callable[[os.DirEntry[str]], bool] = lambda entry: False,
) -> Iterator[os.DirEntry[str]]:
    """All but the folders, each with its status read. One that cannot be read costs no other."""
    for entry in file_tree.walk(folder, is_left_out):
        try:
            status = entry.stat(follow_symlinks=False)
            if _is_folder(entry) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(entry, 0o700)  # An agent that is not root could not look inside.
        except OSError:
            unreadable.append(os.path.relpath(entry, folder))
        else:
            if not _is_folder(entry):
                yield entry


def _in_job_folder(
    workspace: Workspace,
    globs: Sequence[str] | None,
    note: Callable[[str], None],
    unreadable: list[str],
) -> Iterator[os.DirEntry[str]]:
    snapshot = workspace.snapshot_file
    signatures = json.loads(snapshot.read_bytes()) if snapshot.exists() else {}
    named = {part for glob in globs or () if not glob.startswith("!") for part in glob.split("/")}
    caches, unmatched = [], []

    def is_new(entry: os.DirEntry[str]) -> bool:
        return signatures.get(entry.path) != _signature(entry)

    def is_left_out(entry: os.DirEntry[str]) -> bool:
        if entry.name in named or not _is_cache_or_environment(entry):
            return False
        if _is_folder(entry):
            is_worth_a_remark = any(map(is_new, _files(Path(entry), [])))
        else:
            is_worth_a_remark = entry.path not in signatures
        if is_worth_a_remark and entry.name != "__pycache__":
            caches.append(os.path.relpath(entry, workspace.work))
        return True

    for entry in _files(workspace.work, unreadable, is_left_out):
        path = Path(entry).relative_to(workspace.work)
        if _is_chosen(path.parts, globs or (), is_new(entry)):
            yield entry
        elif is_new(entry):
            unmatched.append(str(path))
    if caches:
        note(f"Not collected, as a cache or an environment: {_first_names(caches)}")
    if unmatched:
        note(f"Not collected, as 'outputs' does not choose it: {_first_names(unmatched)}")


def _is_cache_or_environment(entry: os.DirEntry[str]) -> bool:
    if any(file_tree.matches([entry.name], [name]) for name in (*_CACHES, *_ENVIRONMENTS)):
        return True
    return _is_folder(entry) and any(os.path.lexists(Path(entry, name)) for name in _MARKERS)


def _is_chosen(path: Sequence[str], globs: Sequence[str], is_new: bool) -> bool:
    """As in a .gitignore: a name matches at any depth, a folder brings its files, the last wins."""
    # With no globs, or only ones that take away, the default stands: all that is new.
    is_chosen = is_new and (not globs or globs[0].startswith("!"))
    for glob in globs:
        pattern = glob.removeprefix("!").rstrip("/")
        is_bare_name = "/" not in pattern and pattern != "."
        parts = ("**", pattern) if is_bare_name else PurePosixPath(pattern).parts
        if file_tree.matches(path, parts) or file_tree.matches(path, [*parts, "**"]):
            is_chosen = not glob.startswith("!")
    return is_chosen


def _resolved(
    workspace: Workspace, folder: Path, entries: Iterator[os.DirEntry[str]], strays: list[str]
) -> Iterator[Output]:
    # A link is followed only inside the job's own folders: the agent can read more than the job.
    root = workspace.files.resolve()
    own = [root / workspace.output.name, root / workspace.work.name]
    for entry in entries:
        path = Path(entry).relative_to(folder)
        name = os.fsencode(path).decode(errors="backslashreplace")
        file = _target(entry, root) if entry.is_symlink() else root / folder.name / path
        if file and any(map(file.is_relative_to, own)) and os.path.isfile(file):
            yield Output(folder == workspace.work, file.stat().st_size, name, file)
        else:
            strays.append(name)


def _target(link: os.DirEntry[str], root: Path) -> Path | None:
    try:
        file = Path(os.path.realpath(link))
        if file.is_relative_to(INSIDE) and not file.is_relative_to(root):
            file = Path(os.path.realpath(root / file.relative_to(INSIDE)))
    except RecursionError:  # A chain of a thousand links, which no program could open either.
        return None
    return file


def _without_clashes(found: Sequence[Output], made: Sequence[Output]) -> list[Output]:
    """The job folder's files, in a folder `work` if they would take the place of another output."""
    files = {output.name for output in found}
    folders = {folder for name in files for folder in file_tree.folders_above(name)}
    tops = {output.name.partition("/")[0] for output in (*found, *made)}
    apart = "work"
    while apart in tops:
        apart += "_"
    placed = []
    for output in made:
        is_taken = output.name in files or output.name in folders
        if is_taken or not files.isdisjoint(file_tree.folders_above(output.name)):
            output = output._replace(name=f"{apart}/{output.name}")
        placed.append(output)
    return placed


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _signature(entry: os.DirEntry[str]) -> list[int]:
    status = entry.stat(follow_symlinks=False)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _first_names(names: list[str]) -> str:
    shown = ", ".join(name[:200].replace("\n", " ") for name in sorted(names)[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")
