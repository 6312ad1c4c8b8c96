"""One pod for each node of an attempt, which is used once."""

import base64
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, cast

from httpx2 import HTTPError, Timeout
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.config.models import Cluster, User
from lightkube.resources.core_v1 import Node, Pod
from lightkube.resources.networking_v1 import NetworkPolicy
from lightkube.types import PatchType

from gardu.messages import Message, message_of
from gardu.protocol.agent import OutboundPolicy
from gardu_server.core.settings import Settings
from gardu_server.fleet.pool_networks import Verdict
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import (
    IMAGE_ERROR,
    KILL_SECONDS,
    NO_CAPACITY,
    PROVISION_FAILED,
    Machine,
    PodTimes,
    ProviderRequest,
)
from gardu_worker.providers import (
    network_policy,
    network_probe,
    pod_manifest,
    pod_resources,
    pod_status,
)
from gardu_worker.providers.base import ProviderError, StartFailed
from gardu_worker.providers.pod_manifest import ERASER_LABEL, HELD_IMAGE, LABEL

_Json = dict[str, Any]

_DELETE_SECONDS, _DELETE_PAUSE_SECONDS = 10, 0.25


class KubernetesProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, self._cluster = config.spec, config.spec["kubernetes"]
        self._token = config.credentials.get("token", "").strip() or None

    def create(self, request: ProviderRequest) -> None:
        with self._client() as client:
            machines = self._machines(client)
            limits = pod_resources.limits(self._cluster, request, machines)
            policy = network_policy.build(
                self._spec, request.machine.id, request.outbound, _addresses(machines)
            )
            try:
                _create(client, NetworkPolicy, policy)
                for rank in range(len(request.names)):
                    _create(client, Pod, pod_manifest.build(self._spec, request, rank, limits))
            except ApiError as error:
                if "exceeded quota" in str(error):
                    raise StartFailed(message_of(error), NO_CAPACITY) from None
                raise

    def check(self, request: ProviderRequest) -> bool:
        own_image = request.job and request.job.image
        with self._client() as client:
            pods = _list(client, Pod, request.machine.id)
            if len(pods) < len(request.names):
                raise StartFailed(Message("fleet.pod_deleted"))
            for pod in pods:
                if failure := pod_status.failure_caused_by_job(pod):
                    raise failure
            for pod in pods:
                if problem := pod_status.problem(pod["status"]):
                    raise StartFailed(problem, IMAGE_ERROR if own_image else PROVISION_FAILED)
            if own_image:
                _start_once_pulled(client, pods, own_image)
        placed_at = list(filter(None, (pod_status.placed_at(pod["status"]) for pod in pods)))
        if 0 < len(placed_at) < len(pods):
            # Two such gangs could hold each other's GPUs for ever.
            held_seconds = (datetime.now(UTC) - min(placed_at)).total_seconds()
            if held_seconds > self._cluster["gang_timeout"]:
                message = Message("fleet.pods_without_room", placed=len(placed_at), pods=len(pods))
                raise StartFailed(message, NO_CAPACITY)
        return len(placed_at) < len(pods)

    def destroy(self, machine: Machine) -> None:
        """The pods go first, so that none is ever without its policy."""
        with self._client() as client:
            for pod in _list(client, Pod, machine.id):
                with _unless(HTTPStatus.NOT_FOUND):
                    client.delete(Pod, pod["metadata"]["name"], grace_period=KILL_SECONDS)
            deadline = time.monotonic() + _DELETE_SECONDS
            while not all(_is_on_lost_machine(client, p) for p in _list(client, Pod, machine.id)):
                if time.monotonic() > deadline:
                    raise ProviderError(Message("fleet.pods_remain"))
                time.sleep(_DELETE_PAUSE_SECONDS)
            for policy in _list(client, NetworkPolicy, machine.id):
                with _unless(HTTPStatus.NOT_FOUND):
                    client.delete(NetworkPolicy, policy["metadata"]["name"])

    def machines(self) -> list[Machine]:
        with self._client() as client:
            found = [*_list(client, Pod, None), *_list(client, NetworkPolicy, None)]
        live = [each["metadata"] for each in found if "deletionTimestamp" not in each["metadata"]]
        ids = {metadata["labels"][LABEL] for metadata in live}
        return [Machine(machine_id, {}) for machine_id in sorted(ids)]

    def check_network(self, check_id: str) -> Verdict | None:
        with self._client() as client:
            for policy in network_probe.policies(self._spec, check_id):
                _create(client, NetworkPolicy, policy)
            pods = _list(client, Pod, check_id)
            statuses = {pod["metadata"]["name"]: pod["status"] for pod in pods}
            for manifest in network_probe.due_pods(self._spec, check_id, statuses):
                if manifest["metadata"]["name"] not in statuses:
                    _create(client, Pod, manifest)
        return network_probe.verdict(self._spec, check_id, statuses)

    def set_outbound(self, policies: dict[str, OutboundPolicy]) -> None:
        with self._client() as client:
            addresses = _addresses(self._machines(client))
            # Those that are turned off come first, since they need no allowed host to resolve.
            for machine_id, outbound in sorted(policies.items(), key=lambda p: p[1].is_enabled):
                policy = network_policy.build(self._spec, machine_id, outbound, addresses)
                with _unless(HTTPStatus.NOT_FOUND):
                    client.patch(NetworkPolicy, machine_id, policy, patch_type=PatchType.MERGE)

    def pod_times(self, machine: Machine) -> list[PodTimes]:
        found = []
        with self._client() as client:
            for pod in _list(client, Pod, machine.id):
                is_deleted = "deletionTimestamp" in pod["metadata"]
                is_suspect = is_deleted or not pod_status.is_ready(pod["status"])
                is_lost = is_suspect and _is_on_lost_machine(client, pod)
                found.append(pod_status.times(pod, is_machine_lost=is_lost))
        return found

    def erase(self, org_id: str, job_ids: list[str], host: str) -> bool:
        return self._run_erasers(org_id, pod_manifest.erasers(self._spec, org_id, job_ids, host))

    def delete_folder(self, org_id: str, subject_id: str) -> bool:
        folders = [f"checkpoints/{subject_id}", f"{pod_manifest.VOLUMES}/{org_id}/{subject_id}"]
        return self._run_erasers(org_id, pod_manifest.claim_erasers(self._spec, org_id, folders))

    def _run_erasers(self, org_id: str, erasers: list[dict[str, Any]]) -> bool:
        wanted = {manifest["metadata"]["name"]: manifest for manifest in erasers}
        with self._client() as client:
            pods = [pod.to_dict() for pod in client.list(Pod, labels={ERASER_LABEL: org_id})]
            statuses = {pod["metadata"]["name"]: pod["status"] for pod in pods}
            is_done = True
            for name, manifest in wanted.items():
                if name not in statuses:
                    client.create(cast(Pod, Pod.from_dict(manifest)))
                if pod_status.exit_code(statuses.get(name, {})) == 0:  # Its phase follows later.
                    continue
                is_done = False
                if problem := pod_status.problem(statuses.get(name, {})):
                    client.delete(Pod, name)  # So that the next sweep makes it again.
                    raise ProviderError(Message("fleet.not_erased", org=org_id, problem=problem))
            if is_done:
                for name in wanted:
                    client.delete(Pod, name)
        return is_done

    def _machines(self, client: Client) -> list[_Json]:
        found = client.list(Node, labels=self._cluster["node_selector"])
        return [machine.to_dict() for machine in found]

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


def _list(client: Client, kind: type[Pod | NetworkPolicy], machine_id: str | None) -> list[_Json]:
    """With no id, those of every machine."""
    return [found.to_dict() for found in client.list(kind, labels={LABEL: machine_id})]


def _create(client: Client, kind: type[Pod | NetworkPolicy], manifest: _Json) -> None:
    with _unless(HTTPStatus.CONFLICT):  # An earlier try made it.
        client.create(cast(Any, kind.from_dict(manifest)))


def _is_on_lost_machine(client: Client, pod: _Json) -> bool:
    if "nodeName" not in pod["spec"]:
        return False
    with _unless(HTTPStatus.NOT_FOUND):
        machine = client.get(Node, pod["spec"]["nodeName"]).to_dict()
        return not pod_status.is_ready(machine["status"])
    return True


def _addresses(machines: list[_Json]) -> list[str]:
    found = [entry for machine in machines for entry in machine["status"].get("addresses", ())]
    return [entry["address"] for entry in found if entry["type"] in ("InternalIP", "ExternalIP")]


def _start_once_pulled(client: Client, pods: list[_Json], image: str) -> None:
    if all(pod_status.true_condition(pod["status"], "Initialized") for pod in pods):
        for pod in pods:
            if pod["spec"]["containers"][0]["image"] == HELD_IMAGE:
                change = {"spec": {"containers": [{"name": "agent", "image": image}]}}
                client.patch(Pod, pod["metadata"]["name"], change)


@contextmanager
def _unless(status: HTTPStatus) -> Iterator[None]:
    """Raises any other answer of the API's."""
    try:
        yield
    except ApiError as error:
        if error.status.code != status:
            raise
