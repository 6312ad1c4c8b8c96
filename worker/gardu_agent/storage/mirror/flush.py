"""Saves all that differs in a folder, once."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain

from gardu.files.spool import Spool
from gardu_agent.storage.mirror.index import LARGE, SMALL, lane_of
from gardu_agent.storage.mirror.mirror import Mirror
from gardu_agent.storage.mirror.push import Found, Pusher
from gardu_agent.storage.mirror.safe_folder import QUIET_SECONDS

_PAUSE_SECONDS = 0.2
_MOST_PASSES = 5


class Flush:
    """Making one finds the differences, so that their size is known before any is saved."""

    def __init__(self, mirror: Mirror, pusher: Pusher | None = None) -> None:
        self.mirror, self.pusher = mirror, pusher or Pusher(mirror)
        self._by_lane = {SMALL: Spool[Found](4000), LARGE: Spool[Found](4000)}
        self._gone = Spool[str](4000)
        self.files = self.size_bytes = 0
        self.pusher.start_over_if_restored()
        for paths in mirror.differences():
            found, gone = self.pusher.sort(paths)
            for one in found:
                self._by_lane[lane_of(one[1])].append(one)
            for path in gone:
                self._gone.append(path)
            self.files += len(found)
            self.size_bytes += sum(size_bytes for _, size_bytes in found)

    def run(
        self, *, removes: bool = True, on_saved: Callable[[int], None] = lambda files: None
    ) -> None:
        """What cannot be saved ends up in the mirror's `problems`."""
        with closing(self._by_lane[SMALL]) as small, closing(self._by_lane[LARGE]) as large:
            for found in chain(small.batches(), ([one] for one in large)):
                self.pusher.save(found, is_urgent=True)
                on_saved(len(found))
        self._save_the_unsettled()
        with closing(self._gone) as gone:  # Last, so that a renamed file is never in neither place.
            for paths in gone.batches() if removes else ():
                self.pusher.remove(paths)
        if self.pusher.removed and self.mirror.problems:  # There may be room for them now.
            self.pusher.try_refused_again()
            self.pusher.save(self.pusher.sort(list(self.mirror.problems))[0], is_urgent=True)

    def _save_the_unsettled(self) -> None:
        """A file that goes on changing is another job's, whose own node saves it."""
        mirror, pusher = self.mirror, self.pusher
        if pusher.again and mirror.folder.has_guessed:
            mirror.give_up.wait(QUIET_SECONDS + _PAUSE_SECONDS)
        for _ in range(_MOST_PASSES):
            paths, pusher.again = list(pusher.again), {}
            pusher.save(pusher.sort(paths)[0], is_urgent=True)
            save_set_aside(mirror, pusher)
            if pusher.again.keys() <= pusher.open_paths.keys():
                return
            time.sleep(_PAUSE_SECONDS)


def save_set_aside(mirror: Mirror, pusher: Pusher) -> None:
    """The copies that conflicts have made, each perhaps a whole folder."""
    while mirror.set_aside:
        top = mirror.set_aside.pop()
        steps: Iterable[list[str]] = chain([[top] if top else []], mirror.differences(top))
        for paths in steps:
            pusher.save(pusher.sort(paths)[0], is_urgent=True)
