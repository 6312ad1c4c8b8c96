"""Stages an attempt's volumes before its meter starts."""

import threading
import time
from collections.abc import Callable

from gardu.errors import ApiError
from gardu.protocol.agent import Assignment, Attached
from gardu.units import format_bytes
from gardu_agent.attempts import launch
from gardu_agent.attempts.staging import StagingError
from gardu_agent.node import Node
from gardu_agent.runtimes.base import Mount
from gardu_agent.storage.folder_sync import Mirror
from gardu_agent.storage.workspace import Workspace, make_own


def mirror_of(node: Node, job: Assignment, workspace: Workspace, volume: Attached) -> Mirror:
    return Mirror(node.server, job.attempt_id, volume.id, workspace.view / "volumes" / volume.name)


def stage(
    node: Node,
    job: Assignment,
    workspace: Workspace,
    give_up: threading.Event,
    note: Callable[[str], None],
) -> dict[str, Mount]:
    mounts, user = {}, node.runtime.job_user
    for volume in job.volumes:
        began, mirror = time.monotonic(), mirror_of(node, job, workspace, volume)
        make_own(mirror.folder, user)
        try:
            targets = mirror.lay_out(user, give_up)
            terms = job.org_id, volume.id, targets, mirror.mover(give_up), user, give_up
            fetched_bytes = node.cache.provide(*terms, is_writable=volume.is_writable)
        except ApiError as error:
            message = f"the volume {volume.name} could not be fetched: {error}"
            raise StagingError("node_error", message, platform_fault=True) from None
        mirror.remember(targets)
        size_bytes = sum(file.size_bytes for file, _ in targets)
        note(
            f"Staged the volume {volume.name} in {time.monotonic() - began:.3f} s: "
            f"{format_bytes(size_bytes)}, of which {format_bytes(fetched_bytes)} had to be fetched."
        )
        name = f"volumes/{volume.name}"
        mounts[name] = launch.mount(node, mirror.folder, name, is_writable=volume.is_writable)
    return mounts
