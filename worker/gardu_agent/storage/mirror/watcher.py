"""Tells which paths of a folder this machine's processes have touched."""

import errno
from typing import NamedTuple

from inotify_simple import INotify, flags

from gardu.files import tree
from gardu_agent.storage.mirror.reading import path_of

_NEW = flags.CREATE | flags.MOVED_TO
_EVENTS = _NEW | flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB | flags.DELETE | flags.MOVED_FROM


class Touched(NamedTuple):
    paths: set[str]
    new_folders: set[str]  # They are not watched yet.
    has_missed_some: bool


class Watcher:
    """Each folder is added by its descriptor. A library's recursive watch would follow links."""

    def __init__(self) -> None:
        self._paths_by_watch: dict[int, str] = {}
        self._inotify: INotify | None = None
        self.is_complete = True  # False once the kernel's limit on watches has been reached.
        try:
            self._inotify = INotify()
        except OSError:
            self.is_complete = False

    def add(self, path: str, descriptor: int) -> bool:
        """Return whether that folder was not yet watched by that name."""
        if self._inotify is None:
            return False
        try:
            watch = self._inotify.add_watch(path_of(descriptor), _EVENTS | flags.EXCL_UNLINK)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self.is_complete = False
            return False
        is_new = self._paths_by_watch.get(watch) != path
        self._paths_by_watch[watch] = path  # A folder that was renamed keeps its watch.
        return is_new

    def read(self) -> Touched:
        paths, new_folders, has_missed_some = set(), set(), False
        for watch, mask, _, name in self._inotify.read(timeout=0) if self._inotify else ():
            folder = self._paths_by_watch.get(watch)
            has_missed_some = has_missed_some or bool(mask & flags.Q_OVERFLOW)
            if folder is None:
                continue
            if mask & flags.IGNORED:
                del self._paths_by_watch[watch]
                continue
            paths |= {folder, tree.join(folder, name)}
            if mask & flags.ISDIR and mask & _NEW:
                new_folders.add(tree.join(folder, name))
        return Touched(paths - {""}, new_folders, has_missed_some)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
