"""One pod for each node of an attempt, which is used once."""

import base64
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any, cast

from httpx2 import HTTPError, Timeout
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.config.models import Cluster, User
from lightkube.resources.core_v1 import Pod

from gardu.messages import Message, message_of
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import IMAGE_ERROR, NO_CAPACITY, Machine, ProviderRequest
from gardu_worker.providers import pod_manifest
from gardu_worker.providers.base import ProviderError, StartFailed, output_tail
from gardu_worker.providers.pod_manifest import ERASER_LABEL, LABEL

_STUCK = {
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
}


class KubernetesProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, self._cluster = config.spec, config.spec["kubernetes"]
        self._token = config.credentials.get("token", "").strip() or None

    def create(self, request: ProviderRequest) -> None:
        with self._client() as client:
            for rank in range(len(request.names)):
                manifest = pod_manifest.build(self._spec, request, rank)
                try:
                    client.create(cast(Pod, Pod.from_dict(manifest)))
                except ApiError as error:
                    if "exceeded quota" in str(error):
                        raise StartFailed(message_of(error), NO_CAPACITY) from None
                    if error.status.code != 409:  # An earlier try made it.
                        raise

    def check(self, request: ProviderRequest) -> bool:
        with self._client() as client:
            pods = [pod.to_dict() for pod in client.list(Pod, labels={LABEL: request.machine.id})]
        if len(pods) < len(request.names):
            raise StartFailed(Message("fleet.pod_deleted"))
        for pod in pods:
            if code := _failure_caused_by_job(pod["status"]):
                raise StartFailed(Message("fleet.pod_killed", cause=code), code)
        for pod in pods:
            if problem := _problem(pod["status"]):
                if request.job and request.job.image:
                    raise StartFailed(problem, IMAGE_ERROR)
                raise StartFailed(problem)
        placed_at = list(filter(None, (_placed_at(pod["status"]) for pod in pods)))
        if 0 < len(placed_at) < len(pods):
            # Two such gangs could hold each other's GPUs for ever.
            held_seconds = (datetime.now(UTC) - min(placed_at)).total_seconds()
            if held_seconds > self._cluster["gang_timeout"]:
                message = Message("fleet.pods_without_room", placed=len(placed_at), pods=len(pods))
                raise StartFailed(message, NO_CAPACITY)
        return len(placed_at) < len(pods)

    def destroy(self, machine: Machine) -> None:
        with self._client() as client:
            for pod in list(client.list(Pod, labels={LABEL: machine.id})):
                try:
                    client.delete(Pod, pod.to_dict()["metadata"]["name"])
                except ApiError as error:
                    if error.status.code != 404:
                        raise

    def machines(self) -> list[Machine]:
        with self._client() as client:
            found = [pod.to_dict()["metadata"] for pod in client.list(Pod, labels={LABEL: None})]
        ids = {pod["labels"][LABEL] for pod in found if "deletionTimestamp" not in pod}
        return [Machine(machine_id, {}) for machine_id in sorted(ids)]

    def erase(self, org_id: str, job_ids: list[str], host: str) -> bool:
        return self._run_erasers(org_id, pod_manifest.erasers(self._spec, org_id, job_ids, host))

    def delete_checkpoints(self, org_id: str, job_id: str) -> bool:
        erasers = pod_manifest.claim_erasers(self._spec, org_id, [f"checkpoints/{job_id}"])
        return self._run_erasers(org_id, erasers)

    def _run_erasers(self, org_id: str, erasers: list[dict[str, Any]]) -> bool:
        wanted = {manifest["metadata"]["name"]: manifest for manifest in erasers}
        with self._client() as client:
            pods = [pod.to_dict() for pod in client.list(Pod, labels={ERASER_LABEL: org_id})]
            statuses = {pod["metadata"]["name"]: pod["status"] for pod in pods}
            is_done = True
            for name, manifest in wanted.items():
                if name not in statuses:
                    client.create(cast(Pod, Pod.from_dict(manifest)))
                if statuses.get(name, {}).get("phase") == "Succeeded":
                    continue
                is_done = False
                if problem := _problem(statuses.get(name, {})):
                    client.delete(Pod, name)  # So that the next sweep makes it again.
                    raise ProviderError(Message("fleet.not_erased", org=org_id, problem=problem))
            if is_done:
                for name in wanted:
                    client.delete(Pod, name)
        return is_done

    @contextmanager
    def _client(self) -> Iterator[Client]:
        try:
            with closing(Client(self._config(), self._cluster["namespace"], Timeout(30))) as client:
                yield client
        except (ApiError, ConfigError, HTTPError, OSError) as error:
            raise ProviderError(f"Kubernetes: {str(error) or type(error).__name__}") from None

    def _config(self) -> KubeConfig:
        """Never a kubeconfig, which could name a program for the worker to run."""
        if "url" not in self._cluster:
            return KubeConfig.from_service_account()
        certificate = self._cluster.get("ca_certificate")
        cluster = Cluster(
            server=self._cluster["url"],
            certificate_auth_data=certificate and base64.b64encode(certificate.encode()).decode(),
        )
        return KubeConfig.from_one(cluster=cluster, user=User(token=self._token))


def _failure_caused_by_job(status: dict[str, Any]) -> str | None:
    """Under cgroup v2 the kernel kills the whole pod, so its agent cannot tell of it."""
    output = status.get("message", "") if status.get("reason") == "Evicted" else ""
    if "exceeds the total limit" in output or "exceeded its local ephemeral storage" in output:
        return "disk_full"
    states = (container["state"] for container in status.get("containerStatuses", ()))
    is_killed = any(state.get("terminated", {}).get("reason") == "OOMKilled" for state in states)
    return "out_of_memory" if is_killed else None


def _problem(status: dict[str, Any]) -> Message | None:
    for container in status.get("containerStatuses", ()):
        waiting, ended = (container["state"].get(kind, {}) for kind in ("waiting", "terminated"))
        if ended or waiting.get("reason") in _STUCK:
            state = ended or waiting
            output = output_tail(state.get("message", ""))
            return Message("fleet.error_at", place=state.get("reason"), problem=output)
    if status.get("phase") in ("Failed", "Succeeded"):
        return Message("fleet.pod_ended", output=output_tail(status.get("message", "")))
    return None


def _placed_at(status: dict[str, Any]) -> datetime | None:
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "True"):
            return datetime.fromisoformat(condition["lastTransitionTime"])
    return None
