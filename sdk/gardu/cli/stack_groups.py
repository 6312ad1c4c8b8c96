"""Groups a job's processes by their stacks, and finds the odd ones."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby
from typing import Literal

from pydantic import BaseModel

from gardu.protocol.inspection import Label, Stacks, Thread, describe_threads


class Member(BaseModel):
    node: int
    rank: int | None
    pid: int


class Group(BaseModel):
    members: list[Member]
    threads: list[Thread]


class Unread(BaseModel):
    node: int
    rank: int | None = None
    pid: int | None = None  # None where it is about the node.
    problem: Label


class Comparison(BaseModel):
    job_id: str
    groups: list[Group]  # The largest first.
    odd: list[Member]  # Those that differ from a majority.
    differ_in: Literal["main_thread", "other_threads"] | None
    unread: list[Unread]


def compare(job_id: str, answers: Mapping[int, Stacks | str]) -> Comparison:
    """`answers` has each node's stacks, or why it gave none."""
    read, unread = [], []
    for node, answer in answers.items():
        if isinstance(answer, str):
            unread.append(Unread(node=node, problem=answer))
            continue
        for process in sorted(answer.processes, key=lambda one: (one.rank or 0, one.pid)):
            member = Member(node=node, rank=process.rank, pid=process.pid)
            if process.threads:
                read.append(Group(members=[member], threads=process.threads))
            else:
                unread.append(Unread(**dict(member), problem=process.problem or "it has no stack"))
        if answer.left_out:
            problem = f"{answer.left_out} more Python processes were not read"
            unread.append(Unread(node=node, problem=problem))
        elif not answer.processes:
            unread.append(Unread(node=node, problem="it has no Python process"))
    # The main thread decides first, since one rank often has a logger's thread that others lack.
    groups, by_main = _merged(read, _every_thread), _merged(read, _main_thread)
    differ_in: Literal["main_thread", "other_threads"] | None = None
    if len(groups) > 1:
        differ_in = "main_thread" if len(by_main) > 1 else "other_threads"
    odd = _outside_majority(by_main if differ_in == "main_thread" else groups)
    return Comparison(job_id=job_id, groups=groups, odd=odd, differ_in=differ_in, unread=unread)


def _main_thread(threads: list[Thread]) -> Hashable:
    return tuple(threads[0].frames)


def _every_thread(threads: list[Thread]) -> Hashable:
    """Without the other threads' names, number and order, which differ by chance."""
    others = frozenset(tuple(thread.frames) for thread in threads[1:] if thread.frames)
    return _main_thread(threads), others


def _merged(groups: list[Group], key: Callable[[list[Thread]], Hashable]) -> list[Group]:
    merged: dict[Hashable, Group] = {}
    for group in groups:
        alike = merged.setdefault(key(group.threads), Group(members=[], threads=group.threads))
        alike.members += group.members
    return sorted(merged.values(), key=lambda group: -len(group.members))


def _outside_majority(groups: list[Group]) -> list[Member]:
    others = [member for group in groups[1:] for member in group.members]
    return others if groups and len(groups[0].members) > len(others) else []


def describe(found: Comparison) -> str:
    parts = []
    for group in found.groups:
        heading = f"{_names(group.members).capitalize()}, innermost call first:"
        parts.append("\n".join([heading, *describe_threads(group.threads)]))
    ending = [f"{_subject(unread).capitalize()}: {unread.problem}" for unread in found.unread]
    ending += [_verdict(found)] if found.groups else []
    return "\n\n".join([*parts, "\n".join(ending)])


def _subject(unread: Unread) -> str:
    if unread.pid is None:
        return f"node {unread.node}"
    member = Member(node=unread.node, rank=unread.rank, pid=unread.pid)
    return f"{_names([member])} cannot be read"


def _verdict(found: Comparison) -> str:
    members = [member for group in found.groups for member in group.members]
    noun = "ranks" if all(member.rank is not None for member in members) else "processes"
    everyone = f"{len(members)} {noun}" + " that were read" * bool(found.unread)
    if len(members) == 1:
        return "There is no other stack to compare it with."
    if found.differ_in is None:
        return f"All {everyone} agree."
    where = "The main threads agree, and other threads differ. " * (
        found.differ_in != "main_thread"
    )
    if not found.odd:
        return f"{where}No majority of the {everyone} agrees."
    return f"{where}The odd {'one is' if len(found.odd) == 1 else 'ones are'} {_names(found.odd)}."


def _names(members: list[Member]) -> str:
    """Such as `ranks 0-2, 5 on nodes 0-1`."""
    ranks = {member.rank for member in members if member.rank is not None}
    names = [f"process {one.pid} on node {one.node}" for one in members if one.rank is None]
    if ranks:
        nodes = {member.node for member in members if member.rank is not None}
        names.insert(0, f"{_numbered('rank', ranks)} on {_numbered('node', nodes)}")
    return ", ".join(names)


def _numbered(noun: str, numbers: Iterable[int]) -> str:
    ordered, spans = sorted(numbers), []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *more = (number for _, number in run)
        spans.append(f"{first}-{more[-1]}" if more else str(first))
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(spans)}"
