"""The pod in which one node of an attempt runs."""

from typing import Any

from gardu_server.fleet.orders import Order
from gardu_worker.providers.base import agent_options

LABEL = "gardu/machine"
_DATA_DIR, _SHARED_DIR = "/var/lib/gardu-agent", "/mnt/gardu"
# The agent is root so that the job can be another user, who cannot read its credential.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"]


def build(spec: dict[str, Any], order: Order, rank: int) -> dict[str, Any]:
    cluster, tenant = spec["kubernetes"], order.tenant
    own_image = tenant and tenant.image
    options = [f"--name={order.names[rank]}", f"--data-dir={_DATA_DIR}"]
    options += agent_options(spec, order.gpus_per_node, "pod")
    volumes: list[dict[str, Any]] = [
        {"name": "data", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    mounts: list[dict[str, Any]] = [
        {"name": "data", "mountPath": _DATA_DIR},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    if tenant and (claim := cluster.get("shared_claim")):
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        for own in f"checkpoints/{tenant.job_id}", f"packages/{tenant.org_id}":
            mounts.append({"name": "shared", "subPath": own, "mountPath": f"{_SHARED_DIR}/{own}"})
        if tenant.resume_from:
            own = f"checkpoints/{tenant.resume_from}"
            place = {"subPath": own, "mountPath": f"{_SHARED_DIR}/{own}", "readOnly": True}
            mounts.append({"name": "shared", **place})
        options += [f"--shared-dir={_SHARED_DIR}", f"--packages-dir={_SHARED_DIR}/packages"]
    if tenant and (cache_dir := spec.get("cache_dir")):
        # Only its own organisation's part, so each has `cache_gb` to itself.
        own_part = {"path": f"{cache_dir}/{tenant.org_id}", "type": "DirectoryOrCreate"}
        volumes.append({"name": "cache", "hostPath": own_part})
        mounts.append({"name": "cache", "mountPath": cache_dir})
    container = {
        "name": "agent",
        "image": own_image or spec["image"],
        # Always, or a customer could name another's private image that is on the node.
        "imagePullPolicy": "Always" if own_image else "IfNotPresent",
        "command": ["gardu", "agent", *(option.replace("$", "$$") for option in options)],
        "env": [
            {"name": "GARDU_JOIN_TOKEN", "value": order.join_tokens[rank]},
            {
                "name": "GARDU_ENGINE_HOST",
                "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}},
            },
        ],
        "resources": {"limits": _limits(cluster, order.gpus_per_node)},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": 0,
            "allowPrivilegeEscalation": False,
            "seccompProfile": {"type": "RuntimeDefault"},
            "capabilities": {"drop": ["ALL"], "add": _CAPABILITIES},
        },
    }
    pod: dict[str, Any] = {
        "containers": [container],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 130,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "hostNetwork": cluster["host_network"],
        "dnsPolicy": "ClusterFirstWithHostNet" if cluster["host_network"] else "ClusterFirst",
        "nodeSelector": cluster["node_selector"],
        "runtimeClassName": cluster.get("runtime_class"),
        "tolerations": [{"key": cluster["gpu_resource"], "operator": "Exists"}],
        "imagePullSecrets": [] if own_image else [{"name": n} for n in cluster["pull_secrets"]],
    }
    if order.avoided_hosts:
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [host]}  # It takes one value.
            for host in order.avoided_hosts
        ]
        terms = {"nodeSelectorTerms": [{"matchFields": others}]}
        pod["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
    metadata = {
        "name": f"{order.machine.id}-{rank}",
        "labels": {LABEL: order.machine.id},
        "annotations": {
            "gardu/job": tenant.job_id if tenant else "",
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        },
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


def _limits(cluster: dict[str, Any], gpus: int) -> dict[str, str]:
    limits = {cluster["gpu_resource"]: str(gpus), **cluster["extra_resources"]}
    if "cpus_per_gpu" in cluster:
        limits["cpu"] = str(gpus * cluster["cpus_per_gpu"])
    if "memory_gib_per_gpu" in cluster:
        limits["memory"] = f"{gpus * cluster['memory_gib_per_gpu']}Gi"
    return limits
