"""What a transfer tells its caller."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from gardu.client.transport import OnProgress


@dataclass
class Copied:
    """It counts files and links, with those that were there already."""

    files: int = 0
    size_bytes: int = 0
    followed_links: int = 0
    sizes_by_path: dict[str, int] | None = None  # Give it a dict to have it filled.

    def count(self, path: str, size_bytes: int) -> None:
        self.files += 1
        self.size_bytes += size_bytes
        if self.sizes_by_path is not None:
            self.sizes_by_path[path] = size_bytes


def counter(stage: str, total_bytes: int, on_progress: OnProgress | None) -> Callable[[int], None]:
    done_bytes, turn = 0, threading.Lock()

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes
        with turn:
            done_bytes += size_bytes
            if on_progress:
                on_progress(stage, done_bytes, total_bytes)

    return advance
