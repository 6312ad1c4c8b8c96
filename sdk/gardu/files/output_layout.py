"""A job's outputs are stored as `RANK/output/…` and `RANK/work/…`. This makes one tree of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gardu.files.tree import FOLDER, content_id, folders_above
from gardu.models import Entry

OUTPUT, WORK = "output", "work"  # `GARDU_OUTPUT_DIR`, and the job's own folder.


class Origin(NamedTuple):
    node_rank: int
    part: str
    name: str


def origin_of(path: str) -> Origin:
    rank, _, rest = path.partition("/")
    part, _, name = rest.partition("/")
    return Origin(int(rank), part, name)


def folder_apart(is_taken: Callable[[str], bool]) -> str:
    """For the job folder's files that would take the place of another output."""
    name = WORK
    while is_taken(name):
        name += "_"
    return name


def arrange(entries: Iterable[Entry]) -> dict[str, Entry]:
    """By their new paths. If two nodes disagree about a name, each node gets its own folder.

    Of the job's folder only the files in question move, since each node often has its own log.
    """
    named = [pair for own in _by_node(entries) for pair in own.items()]
    apart = {_in_node_folder(name, entry): entry for name, entry in named}
    if _disputed(pair for pair in named if origin_of(pair[1].path).part == OUTPUT):
        return apart
    disputed, merged = _disputed(named), []
    for name, entry in named:
        must_move = origin_of(entry.path).part == WORK and _is_within(name, disputed)
        merged.append((_in_node_folder(name, entry) if must_move else name, entry))
    return apart if _disputed(merged) else dict(merged)


def merge(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Like `arrange`, but if two nodes disagree about a name, the first node's file stands."""
    merged: dict[str, Entry] = {}
    for own in _by_node(entries):
        taken = _disputed([*merged.items(), *own.items()])
        merged = {name: own[name] for name in own if not _is_within(name, taken)} | merged
    return merged


def _by_node(entries: Iterable[Entry]) -> list[dict[str, Entry]]:
    by_rank: dict[int, dict[str, dict[str, Entry]]] = defaultdict(lambda: {OUTPUT: {}, WORK: {}})
    for entry in entries:
        rank, part, name = origin_of(entry.path)
        if name:
            by_rank[rank][part][name] = entry
    return [_of_one_node(by_rank[rank]) for rank in sorted(by_rank)]


def _of_one_node(parts: dict[str, dict[str, Entry]]) -> dict[str, Entry]:
    outputs, work = parts[OUTPUT], parts[WORK]
    clashes = _disputed([*outputs.items(), *work.items()])
    tops = {name.partition("/")[0] for name in (*outputs, *work)}
    apart = folder_apart(tops.__contains__)
    moved = {
        f"{apart}/{name}" if _is_within(name, clashes) else name: entry
        for name, entry in work.items()
    }
    return moved | outputs


def _in_node_folder(name: str, entry: Entry) -> str:
    return f"node-{origin_of(entry.path).node_rank}/{name}"


def _is_within(name: str, places: set[str]) -> bool:
    return bool(places) and not places.isdisjoint([name, *folders_above(name)])


def _disputed(named: Iterable[tuple[str, Entry]]) -> set[str]:
    """The names that stand for different files, or for both a file and a folder."""
    contents = defaultdict(set)
    for name, entry in named:
        contents[name].add(content_id(entry))
        for folder in folders_above(name):
            contents[folder].add(FOLDER)
    return {name for name, found in contents.items() if len(found) > 1}
