"""Chooses an attempt's outputs: all in `GARDU_OUTPUT_DIR`, and what it made in its own folder."""

import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import translate
from functools import cached_property
from pathlib import Path, PurePosixPath

from gardu.files import output_layout, tree
from gardu.files.output_layout import OUTPUT, WORK
from gardu_agent.storage import file_tree
from gardu_agent.storage.mirror.mirror import Selection
from gardu_agent.storage.mirror.safe_folder import SafeFolder
from gardu_agent.storage.workspace import INSIDE, Workspace

_CACHES = (
    *("__pycache__", "*.pyc", "*.egg-info", ".cache", ".*_cache", ".ipynb_checkpoints"),
    *(".git", ".hg", ".triton", ".nv", "torch_extensions", "models--*", "datasets--*", ".locks"),
)
_ENVIRONMENTS = "site-packages", "node_modules", ".tox", ".env", ".netrc", ".ssh", ".aws"
_SKIPPED_NAME = re.compile("|".join(map(translate, (*_CACHES, *_ENVIRONMENTS))))
# A folder that holds one of these is a cache or an environment, whatever its name.
_MARKERS = "CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"
_MOST_NAMED = 10


def snapshot_job_folder(workspace: Workspace) -> None:
    """Note what the folder holds before the command starts."""
    entries = file_tree.walk(workspace.work)
    signatures = {entry.path: _signature(entry.stat(follow_symlinks=False)) for entry in entries}
    workspace.snapshot_file.write_text(json.dumps(signatures))


class OutputSelection(Selection):
    """Its paths begin with `output/` or `work/`."""

    def __init__(self, workspace: Workspace, globs: Sequence[str] | None) -> None:
        self._workspace, self._globs = workspace, globs
        self._folder = SafeFolder(workspace.files)
        chosen = [glob for glob in globs or () if not glob.startswith("!")]
        self._named = {part for glob in chosen for part in glob.split("/")}
        self._caches, self._unmatched, self._strays = set[str](), set[str](), set[str]()

    @cached_property
    def _at_start(self) -> dict[str, list[int]]:
        file = self._workspace.snapshot_file
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def enters(self, path: str) -> bool:
        part, _, inner = path.partition("/")
        if part != WORK or self._globs == []:
            return part == OUTPUT
        name = inner.rpartition("/")[2]
        if not inner or name in self._named or not self._is_cache_or_environment(path, name):
            return True
        if name != "__pycache__":
            self._caches.add(inner)
        return False

    def _is_cache_or_environment(self, path: str, name: str) -> bool:
        if _SKIPPED_NAME.match(name):
            return True
        with suppress(OSError), self._folder.opened(path) as folder:
            return any(
                os.access(one, os.F_OK, dir_fd=folder, follow_symlinks=False) for one in _MARKERS
            )
        return False

    def keeps(self, path: str, status: os.stat_result) -> bool:
        if not self._is_chosen(path, status):
            return False
        if stat.S_ISLNK(status.st_mode):
            with suppress(OSError):
                if self._destination(path) is not None:
                    return True
            self._strays.add(path.partition("/")[2])
            return False
        return True

    def _is_chosen(self, path: str, status: os.stat_result) -> bool:
        part, _, inner = path.partition("/")
        if part == OUTPUT or not inner:
            return bool(inner)
        is_new = self._is_new(f"{self._workspace.work}/{inner}", status)
        is_chosen = _matches(inner.split("/"), self._globs or (), is_new)
        if is_new and not is_chosen and not stat.S_ISDIR(status.st_mode):
            self._unmatched.add(inner)
        return is_chosen

    def _is_new(self, file: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):
            return file not in self._at_start
        return self._at_start.get(file) != _signature(status)

    def _destination(self, link: str) -> str | None:
        """None unless it stays in its own one of the two folders."""
        part, _, inner = link.partition("/")
        destination = tree.link_destination(inner, self._folder.read_link(link))
        return None if destination is None else tree.join(part, destination)

    def tidy(self) -> None:
        """Once no process of the job is left: turn what could not be stored into what can."""
        root = self._workspace.files

        def is_left_out(entry: os.DirEntry[str]) -> bool:
            if not entry.is_dir(follow_symlinks=False):
                return False
            if os.geteuid() and not os.access(entry, os.R_OK | os.X_OK):
                os.chmod(entry, 0o700)  # An agent that is not root could not look inside.
            return not self.enters(os.path.relpath(entry, root))

        odd = [
            Path(entry)
            for part in filter(self.enters, (OUTPUT, WORK))
            for entry in file_tree.walk(root / part, is_left_out)
            if entry.is_symlink() or not entry.name.isascii()
        ]
        for file in odd:
            with suppress(OSError):
                if file.is_symlink():
                    self._replace_if_broken_elsewhere(file)
        for file in reversed(odd):  # What a folder holds comes before the folder.
            as_text = file.with_name(os.fsencode(file.name).decode(errors="backslashreplace"))
            with suppress(OSError):
                if as_text != file and not os.path.lexists(as_text):
                    file.rename(as_text)

    def _replace_if_broken_elsewhere(self, link: Path) -> None:
        """A link to one of the job's own files, which a download could not follow, becomes it."""
        root = self._workspace.files.resolve()
        path, file = str(link.relative_to(self._workspace.files)), _target(link, root)
        # Only inside the job's own folders: the agent can read more than the job.
        is_own = file and any(file.is_relative_to(root / part) for part in (OUTPUT, WORK))
        if not (file and is_own and file.is_file() and self._is_chosen(path, link.lstat())):
            return
        target = str(file.relative_to(root))
        is_collected = all(map(self.enters, [*tree.folders_above(target), target]))
        if self._destination(path) is None or not (
            is_collected and self._is_chosen(target, file.stat())
        ):
            link.unlink()
            os.link(file, link)

    def name_of(self, path: str) -> str:
        """As a download has it."""
        part, _, inner = path.partition("/")
        if part == WORK and os.path.lexists(self._workspace.output / inner):
            folders = self._workspace.output, self._workspace.work
            apart = output_layout.folder_apart(
                lambda n: any(os.path.lexists(f / n) for f in folders)
            )
            return f"{apart}/{inner}"
        return inner

    def remarks(self, left_out: Collection[str]) -> Iterator[str]:
        """On what was seen and not chosen. Only once no process of the job is left."""
        caches = [inner for inner in self._caches if self._holds_new(self._workspace.work / inner)]
        strays = self._strays | {path.partition("/")[2] for path in left_out}
        if caches:
            yield f"Not collected, as a cache or an environment: {first_names(caches)}"
        if self._unmatched:
            yield f"Not collected, as 'outputs' does not choose it: {first_names(self._unmatched)}"
        if strays:
            yield f"Not collected, as it is not a file of the job's own: {first_names(strays)}"

    def _holds_new(self, place: Path) -> bool:
        if place.is_symlink() or not place.is_dir():
            return str(place) not in self._at_start
        files = (one for one in file_tree.walk(place) if not one.is_dir(follow_symlinks=False))
        return any(self._is_new(one.path, one.stat(follow_symlinks=False)) for one in files)


def _matches(path: Sequence[str], globs: Sequence[str], is_new: bool) -> bool:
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


def _target(link: Path, root: Path) -> Path | None:
    try:
        file = Path(os.path.realpath(link))
        if file.is_relative_to(INSIDE) and not file.is_relative_to(root):
            file = Path(os.path.realpath(root / file.relative_to(INSIDE)))
    except RecursionError:  # A chain of a thousand links, which no program could open either.
        return None
    return file


def _signature(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def first_names(names: Collection[str]) -> str:
    texts = (os.fsencode(name[:200]).decode(errors="backslashreplace") for name in sorted(names))
    shown = ", ".join(text.replace("\n", " ") for text in list(texts)[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")
