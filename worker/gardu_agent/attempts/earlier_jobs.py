"""Stages the outputs and checkpoints of other jobs that an attempt reads, in the node's cache."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from gardu.client.mover import Mover
from gardu.errors import ApiError
from gardu.files import output_layout, tree
from gardu.messages import Message, message_of
from gardu.models import Entry
from gardu.spec.job_folder import FIRST_VARIABLE, ROOT_VARIABLE, JobFolder
from gardu.units import format_bytes
from gardu_agent.attempts import mirrors
from gardu_agent.context import AttemptContext
from gardu_agent.errors import Abandoned, AttemptError, NodeError
from gardu_agent.storage import transfers
from gardu_agent.storage.cache import Staging
from gardu_agent.storage.workspace import make_own

_MOUNT = "outputs-from"
# In a Trainer's checkpoint. It is twice the size of the weights, and no engine reads it.
_OPTIMISER_STATE = "optimizer.pt"


def stage(context: AttemptContext) -> None:
    """In a thread, off the meter."""
    folders, root = context.assignment.job_folders, context.cache_view() / _MOUNT
    paths_by_whole = defaultdict(list)
    for folder in folders:
        paths_by_whole[folder._replace(path="")].append(folder.path)
    make_own(root, context.node.runtime.job_user)
    for whole, paths in paths_by_whole.items():
        try:
            _stage_one(context, whole, paths, root / str(whole))
        except ApiError as error:
            facts = {"name": whole.volume_name, "cause": message_of(error)}
            raise NodeError(Message("agent.volume_not_fetched", **facts)) from None
    context.add_mount(root, _MOUNT, ROOT_VARIABLE, is_writable=False)
    context.variables[FIRST_VARIABLE] = str(context.mounts[_MOUNT].target / str(folders[0]))


def _stage_one(context: AttemptContext, whole: JobFolder, paths: list[str], target: Path) -> None:
    job, node, give_up = context.assignment, context.node, context.stopping

    def stop_if_asked(size_bytes: int) -> None:
        if give_up.is_set():
            raise Abandoned

    began, route = time.monotonic(), mirrors.route_of(context, whole.volume_name)
    mover = Mover(node.server, route, partial(transfers.retry, give_up=give_up), stop_if_asked)
    laid_out = _lay_out(mover, whole, is_for_replica=job.service is not None)
    for path in paths:
        if not entries_for(laid_out, [path]):
            missing = str(whole._replace(path=path))
            message = Message("agent.no_job_folder", folder=missing, job_id=whole.job_id)
            raise AttemptError("no_inputs", message)
    entries, user = entries_for(laid_out, paths), node.runtime.job_user
    make_own(target, user)
    place = job.org_id, whole.volume_name, context.cache_view(), target
    staging = Staging(*place, mover, user, give_up, is_writable=False)
    fetched_bytes = node.cache.provide(staging, entries)
    size_bytes = sum(entry.size_bytes for entry in entries)
    context.note(
        f"Staged the {whole.kind} of {whole.job_id} in {time.monotonic() - began:.3f} s: "
        f"{format_bytes(size_bytes)}, of which {format_bytes(fetched_bytes)} had to be fetched."
    )


def _lay_out(mover: Mover, whole: JobFolder, *, is_for_replica: bool) -> dict[str, Entry]:
    if whole.kind == "checkpoints":
        entries = (e for e in mover.entries() if e.path.rpartition("/")[2] != _OPTIMISER_STATE)
        return {entry.path: entry for entry in entries}
    # A model must stay where its endpoint found it, even if the nodes disagree about some file.
    return (output_layout.merge if is_for_replica else output_layout.arrange)(mover.entries())


def entries_for(laid_out: Mapping[str, Entry], paths: Sequence[str]) -> list[Entry]:
    """All that is at or below the paths, and all that their links lead to."""
    links = {name: entry.target for name, entry in laid_out.items() if entry.target}
    wanted, followed = set(paths), set[str]()
    for _ in range(tree.MOST_LINKS):
        # Each is a link, and the path that is asked for through it.
        pairs = [(link, link) for link in links if _is_within(link, wanted)]
        pairs += [(s, path) for path in wanted for s in tree.folders_above(path) if s in links]
        followed.update(link for link, _ in pairs)
        ends = (tree.link_destination(s, links[s] + path.removeprefix(s)) for s, path in pairs)
        found = {end for end in ends if end is not None}
        if found <= wanted:
            break
        wanted |= found
    chosen = (name for name in sorted(laid_out) if name in followed or _is_within(name, wanted))
    return [laid_out[name]._replace(path=name) for name in chosen]


def _is_within(name: str, paths: set[str]) -> bool:
    return not paths.isdisjoint(["", name, *tree.folders_above(name)])
