"""The files of a volume that an export or a copy reads, as they were when it began."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gardu.files import output_layout, tree
from gardu.files.chunks import CHUNK_BYTES
from gardu.files.spool import Spool
from gardu.messages import Message
from gardu.models import Entry
from gardu_server.core.errors import NotFound
from gardu_server.identity.permissions import SYSTEM, Caller
from gardu_server.storage.transfers import errors
from gardu_server.storage.transfers.errors import Failed
from gardu_server.storage.transfers.requests import path_below, path_of_single_file
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.volumes import chunks, manifests, service

MAX_ARRANGED_OUTPUTS = 200_000  # They are all in memory while they are arranged.
_OF_ONE_NODE = re.compile(rf"[0-9]+/({output_layout.OUTPUT}|{output_layout.WORK})(/|$)")
_MOST_LINKS = 40


class Chosen(NamedTuple):
    entry: Entry
    target: str  # Its path in the other volume, or its key in the bucket.


def is_arranged(seen: service.View, path: str) -> bool:
    """Outputs are read as `gardu download` lays them out, unless the path is a stored one."""
    return seen.volume.outputs_job_id is not None and not _OF_ONE_NODE.match(path)


class StoredSource:
    def __init__(self, run: Run) -> None:
        self._run, options = run, run.options
        reader = Caller(SYSTEM.actor, "viewer", run.transfer.org_id)
        with run.platform.read() as tx:
            self._seen = service.view(tx, reader, options.source_volume, options.snapshot)
        if self._seen.volume.id != run.transfer.source_volume_id:  # Another has its name now.
            raise Failed("not_found", Message("transfers.volume_deleted"))

    def list_into(self, listed: Spool[Chosen], target: str) -> str:
        """Return the target, which may have gained the name of the source's folder."""
        options = self._run.options
        own_name = options.source_path.rpartition("/")[2]
        root, entries = self._entries()
        first = next(entries, None)
        if first is None:
            raise errors.nothing_at(self._run.transfer.source)
        is_folder = first.path != root or first.kind == tree.FOLDER
        if is_folder and own_name and options.keep_folder_name:
            target = f"{path_below(target, own_name)}/"
        count, total_bytes, is_empty = 0, 0, True
        for entry in chain([first], entries):
            self._run.check()
            name = entry.path.removeprefix(root).removeprefix("/") if is_folder else own_name
            path = (path_below if is_folder else path_of_single_file)(target, name)
            if path and options.wants(name):
                listed.append(Chosen(entry, path.removesuffix("/")))
                count += entry.kind != tree.FOLDER
                total_bytes, is_empty = total_bytes + entry.size_bytes, False
        if is_empty and (options.include or options.exclude):
            raise errors.nothing_at(self._run.transfer.source)
        self._run.begin(count, total_bytes)
        return target

    def read(self, checksums: Sequence[str]) -> Iterator[bytes]:
        """In pieces of any size."""
        try:
            for piece in chunks.read(self._run.platform, self._seen.space, checksums):
                self._run.check()
                yield piece
        except NotFound:
            raise errors.SourceChanged(self._run.transfer.source) from None

    def _entries(self) -> tuple[str, Iterator[Entry]]:
        """Where the source's path leads, and in order what is at it and below it."""
        platform, seen, path = self._run.platform, self._seen, self._run.options.source_path
        if not is_arranged(seen, path):
            with platform.read() as tx:
                root = service.followed(tx, seen, path)
            return root, manifests.entries(platform, seen.volume, root, seen.version)
        stored = manifests.entries(platform, seen.volume, "", seen.version)
        some = list(islice(stored, MAX_ARRANGED_OUTPUTS + 1))
        if len(some) > MAX_ARRANGED_OUTPUTS:
            message = Message("transfers.too_many_outputs", limit=MAX_ARRANGED_OUTPUTS)
            raise Failed("too_large", message)
        by_path = output_layout.arrange(some)
        root = self._followed(by_path, path)
        below = (one for one in sorted(by_path) if f"{one}/".startswith(f"{root}/") or not root)
        return root, (by_path[one]._replace(path=one) for one in below)

    def _followed(self, by_path: dict[str, Entry], path: str) -> str:
        for _ in range(_MOST_LINKS):
            steps = (step for step in [*tree.folders_above(path), path] if step in by_path)
            link = next((step for step in steps if by_path[step].kind == "link"), None)
            if link is None:
                return path
            rest = f"{by_path[link].target}{path.removeprefix(link)}"
            if (destination := tree.link_destination(link, rest)) is None:
                break
            path = destination
        raise errors.nothing_at(self._run.transfer.source)


def has_regular_chunks(entry: Entry) -> bool:
    """An output of release 0.1.0 is one chunk, of any size."""
    return len(entry.chunks) == math.ceil(entry.size_bytes / CHUNK_BYTES)
