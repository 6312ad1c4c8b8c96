"""The pod in which one node of an attempt runs."""

import hashlib
from typing import Any

from gardu_server.fleet.provisioning import ProviderRequest
from gardu_worker.providers.base import agent_options

_Json = dict[str, Any]

LABEL, ORG_LABEL, ERASER_LABEL = "gardu/machine", "gardu/org", "gardu/erases"
# No machine has this image, so a container that names it waits until it is given another.
HELD_IMAGE = "localhost/gardu-waits-for-its-gang:0"
# On the claim. Not where a machine's agent would look, since a pod's may be a customer's own.
VOLUMES = "pod-volumes"
_SMALL = {"limits": {"cpu": "250m", "memory": "256Mi", "ephemeral-storage": "64Mi"}}
_DATA_DIR, _SHARED_DIR = "/var/lib/gardu-agent", "/mnt/gardu"
# The agent is root so that the job can be another user, who cannot read its credential.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]
_SECURITY_CONTEXT = {
    "runAsUser": 0,
    "allowPrivilegeEscalation": False,
    "seccompProfile": {"type": "RuntimeDefault"},
    "capabilities": {"drop": ["ALL"], "add": _CAPABILITIES},
}
_FOLDERS_PER_POD = 5000  # Well within the size of a Kubernetes object.


def build(spec: _Json, request: ProviderRequest, rank: int, limits: _Json) -> _Json:
    cluster, job = spec["kubernetes"], request.job
    own_image = job and job.image
    options = [f"--name={request.names[rank]}", f"--data-dir={_DATA_DIR}"]
    options += agent_options(spec, request.gpus_per_node, "pod")
    volumes: list[_Json] = [
        {"name": "data", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    mounts: list[_Json] = [
        {"name": "data", "mountPath": _DATA_DIR},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    claim, cache_dir = cluster.get("shared_claim"), spec.get("cache_dir")
    if job and claim:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        for own in f"checkpoints/{job.job_id}", f"packages/{job.org_id}":
            mounts.append({"name": "shared", "subPath": own, "mountPath": f"{_SHARED_DIR}/{own}"})
        # No other volume, since the job sees all that its agent does.
        for subject_id in job.job_id, *job.writable_volume_ids:  # The first is for an index.
            own = f"{job.org_id}/{subject_id}"
            in_pod = f"{_SHARED_DIR}/volumes/{own}"
            mounts.append({"name": "shared", "subPath": f"{VOLUMES}/{own}", "mountPath": in_pod})
        if job.resume_from:
            own = f"checkpoints/{job.resume_from}"
            place = {"subPath": own, "mountPath": f"{_SHARED_DIR}/{own}", "readOnly": True}
            mounts.append({"name": "shared", **place})
        options += [f"--shared-dir={_SHARED_DIR}", f"--packages-dir={_SHARED_DIR}/packages"]
    if job and cache_dir:
        # Only its own organisation's part, so each has `cache_gb` to itself.
        own_part = {"path": f"{cache_dir}/{job.org_id}", "type": "DirectoryOrCreate"}
        volumes.append({"name": "cache", "hostPath": own_part})
        mounts.append({"name": "cache", "mountPath": cache_dir})
    container: _Json = {
        "name": "agent",
        "image": own_image or spec["image"],
        # Always, or a customer could name another's private image that is on the node.
        "imagePullPolicy": "Always" if own_image else "IfNotPresent",
        "command": ["gardu", "agent", *(option.replace("$", "$$") for option in options)],
        "env": [
            {"name": "GARDU_JOIN_TOKEN", "value": request.join_tokens[rank]},
            {"name": "GARDU_POD_MEMORY_LIMIT", "value": limits["memory"]},
            {"name": "GARDU_POD_NETWORK_IS_OPEN", "value": "1" if request.is_network_open else ""},
            {
                "name": "GARDU_ENGINE_HOST",
                "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}},
            },
        ],
        "resources": {"requests": limits, "limits": limits},
        "volumeMounts": mounts,
    }
    pod: _Json = {
        "volumes": volumes,
        "terminationGracePeriodSeconds": 130,
        "enableServiceLinks": False,
        "dnsPolicy": "ClusterFirstWithHostNet" if cluster["host_network"] else "ClusterFirst",
        "nodeSelector": cluster["node_selector"],
        "runtimeClassName": cluster.get("runtime_class"),
        "imagePullSecrets": [] if own_image else [{"name": n} for n in cluster["pull_secrets"]],
    }
    if own_image and len(request.names) > 1:
        # The bill starts with the first container, so none starts until all have the image.
        pod["initContainers"] = [_puller(own_image)]
        container |= {"image": HELD_IMAGE, "imagePullPolicy": "Never"}
    if request.avoided_hosts:
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [host]}  # It takes one value.
            for host in request.avoided_hosts
        ]
        terms = {"nodeSelectorTerms": [{"matchFields": others}]}
        pod["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
    metadata: _Json = {
        "name": f"{request.machine.id}-{rank}",
        "labels": {LABEL: request.machine.id, ORG_LABEL: job.org_id if job else ""},
        "annotations": {
            "gardu/job": job.job_id if job else "",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        },
    }
    if mbit_per_s := request.outbound.max_mbit_per_s:
        metadata["annotations"]["kubernetes.io/egress-bandwidth"] = f"{mbit_per_s}M"
    return _manifest(cluster, metadata, container, pod)


def _puller(image: str) -> _Json:
    return {
        "name": "pull",
        "image": image,
        "imagePullPolicy": "Always",
        "command": ["true"],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],  # An image may ask for all.
        "resources": _SMALL,
        "securityContext": _SECURITY_CONTEXT,
    }


def probe(spec: _Json, name: str, labels: _Json, command: list[str], port: int | None) -> _Json:
    """On the network of the pool's jobs. With a port, it is ready once it listens there."""
    cluster = spec["kubernetes"]
    container = {
        "name": "probe",
        "image": spec["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "resources": _SMALL | {"requests": {"cpu": "10m", "memory": "32Mi"}},
    }
    if port:
        container["readinessProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    pod = {
        "nodeSelector": cluster["node_selector"],
        "runtimeClassName": cluster.get("runtime_class"),
        "imagePullSecrets": [{"name": secret} for secret in cluster["pull_secrets"]],
    }
    return _manifest(cluster, {"name": name, "labels": labels}, container, pod)


def erasers(spec: _Json, org_id: str, job_ids: list[str], host: str) -> list[_Json]:
    """Pods that delete an organisation's folders from a host's cache, or from the shared claim."""
    if host and spec.get("cache_dir"):
        volume = {"hostPath": {"path": spec["cache_dir"], "type": "DirectoryOrCreate"}}
        return [_eraser(spec, org_id, host, volume, [org_id])]
    if host:
        return []
    folders = [f"packages/{org_id}", f"{VOLUMES}/{org_id}"]
    folders += [f"checkpoints/{job_id}" for job_id in job_ids]
    return claim_erasers(spec, org_id, folders)


def claim_erasers(spec: _Json, org_id: str, folders: list[str]) -> list[_Json]:
    claim = spec["kubernetes"].get("shared_claim")
    if not claim:
        return []
    volume = {"persistentVolumeClaim": {"claimName": claim}}
    return [
        _eraser(spec, org_id, "", volume, folders[start : start + _FOLDERS_PER_POD])
        for start in range(0, len(folders), _FOLDERS_PER_POD)
    ]


def _eraser(spec: _Json, org_id: str, host: str, volume: _Json, folders: list[str]) -> _Json:
    cluster = spec["kubernetes"]
    container = {
        "name": "erase",
        "image": spec["image"],
        "imagePullPolicy": "IfNotPresent",
        "command": ["rm", "-rf", "--", *(f"{_SHARED_DIR}/{folder}" for folder in folders)],
        "resources": _SMALL,
        "volumeMounts": [{"name": "files", "mountPath": _SHARED_DIR}],
    }
    pull_secrets = [{"name": name} for name in cluster["pull_secrets"]]
    pod: _Json = {"volumes": [{"name": "files", **volume}], "imagePullSecrets": pull_secrets}
    pod |= {"nodeName": host} if host else {"nodeSelector": cluster["node_selector"]}
    digest = hashlib.sha256(repr([spec["name"], host, volume, folders]).encode()).hexdigest()
    metadata = {"name": f"gardu-erase-{digest[:16]}", "labels": {ERASER_LABEL: org_id}}
    return _manifest(cluster, metadata, container, pod)


def _manifest(cluster: _Json, metadata: _Json, container: _Json, pod: _Json) -> _Json:
    """With what every pod of Gardu's has."""
    container |= {"terminationMessagePolicy": "FallbackToLogsOnError"}
    pod |= {
        "containers": [container | {"securityContext": _SECURITY_CONTEXT}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "hostNetwork": cluster["host_network"],
        "tolerations": [{"key": cluster["gpu_resource"], "operator": "Exists"}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}
