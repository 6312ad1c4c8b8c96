"""Reads what Kubernetes says of a pod."""

from datetime import datetime
from typing import Any

from gardu.messages import Message
from gardu_server.fleet.provisioning import PodTimes
from gardu_worker.providers.base import StartFailed, output_tail
from gardu_worker.providers.pod_manifest import HELD_IMAGE

_Json = dict[str, Any]

_STUCK = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
}
_OVER_DISK_LIMIT = "exceeds the total limit", "exceeded its local ephemeral storage"


def failure_caused_by_job(pod: _Json) -> StartFailed | None:
    """Under cgroup v2 the kernel kills the whole pod, so its agent cannot tell of it."""
    status, limits = pod["status"], pod["spec"]["containers"][0]["resources"]["limits"]
    output = status.get("message", "") if status.get("reason") == "Evicted" else ""
    if any(words in output for words in _OVER_DISK_LIMIT):
        limit = limits.get("ephemeral-storage")
        return StartFailed(Message("fleet.pod_limit", limit=limit), "disk_full")
    if _state(status).get("terminated", {}).get("reason") == "OOMKilled":
        return StartFailed(Message("fleet.pod_limit", limit=limits.get("memory")), "out_of_memory")
    return None


def problem(status: _Json) -> Message | None:
    pulls = status.get("initContainerStatuses", [])
    for container in [*pulls, *status.get("containerStatuses", ())]:
        waiting, ended = (container["state"].get(kind, {}) for kind in ("waiting", "terminated"))
        # Once it has its real image, its state may for a moment still be about the other.
        is_held = container["image"] == HELD_IMAGE or HELD_IMAGE in waiting.get("message", "")
        if is_held or (container in pulls and ended.get("exitCode") == 0):
            continue
        if ended or waiting.get("reason") in _STUCK:
            state = ended or waiting
            output = output_tail(state.get("message", ""))
            return Message("fleet.error_at", place=state.get("reason"), problem=output)
    if status.get("phase") in ("Failed", "Succeeded"):
        return Message("fleet.pod_ended", output=output_tail(status.get("message", "")))
    return None


def placed_at(status: _Json) -> datetime | None:
    condition = true_condition(status, "PodScheduled")
    return datetime.fromisoformat(condition["lastTransitionTime"]) if condition else None


def is_ready(status: _Json) -> bool:
    return true_condition(status, "Ready") is not None


def exit_code(status: _Json) -> int | None:
    code: int | None = _state(status).get("terminated", {}).get("exitCode")
    return code


def times(pod: _Json, *, is_machine_lost: bool) -> PodTimes:
    state = _state(pod["status"])
    run = state.get("running") or state.get("terminated") or {}
    # Kubernetes marks a pod that it ends for the cluster's sake, but not one over its own limits.
    # It has no limit on processes for a single pod, and evicts the one that has the most.
    disruption = true_condition(pod["status"], "DisruptionTarget")
    is_disrupted = disruption is not None and "resource: pids" not in disruption.get("message", "")
    return PodTimes(
        started_at=_moment(run.get("startedAt")),
        finished_at=_moment(run.get("finishedAt")),
        is_running="running" in state,
        is_deleted="deletionTimestamp" in pod["metadata"],
        is_disrupted=is_disrupted or is_machine_lost,
    )


def true_condition(status: _Json, kind: str) -> _Json | None:
    conditions: list[_Json] = status.get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, "True")), None)


def _state(status: _Json) -> _Json:
    """Of the container that has the GPUs."""
    containers = status.get("containerStatuses")
    return dict(containers[0]["state"]) if containers else {}


def _moment(text: str | None) -> datetime | None:
    """A container that could not start is given the year 1970."""
    return datetime.fromisoformat(text) if text and not text.startswith("1970") else None
