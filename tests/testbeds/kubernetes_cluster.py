"""Kubernetes with one node that claims eight GPUs and has Gardu's images."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import program
from tests.testbeds import containerd, server_images
from tests.testbeds.cache import CACHE
from tests.testbeds.commands import SBIN, unavailable
from tests.testbeds.testbed import ADDRESS

PODS = "10.202.0.0/24"
_SERVICES = "10.201.0.0/24"
_CNI_FOLDERS = ("/usr/lib/cni", "/opt/cni/bin")
_PROGRAMS = CACHE / "kubernetes/bin"
_URL = "https://127.0.0.1:6443"
_NODE = "node1"
_GPUS = "8"


def start(testbed):
    if not all((_PROGRAMS / name).exists() for name in ("etcd", "kube-apiserver", "kubelet")):
        unavailable(
            f"Kubernetes is missing; install it with 'micromamba create -p {_PROGRAMS.parent} "
            "-c conda-forge etcd kubernetes-client=1.34 kubernetes-node=1.34 "
            "kubernetes-server=1.34'"
        )
    archive = server_images.archive()
    testbed.variables |= {
        "TEST_JOB_IMAGE": server_images.AGENT_IMAGE,
        "PATH": os.pathsep.join([str(_PROGRAMS), testbed.variables["PATH"]]),
        "KUBECONFIG": str(testbed.folder / "kubeconfig"),
        "KUBECACHEDIR": str(testbed.folder / "kubectl"),
        "TEST_KUBERNETES_URL": _URL,
        "TEST_KUBERNETES_CA_FILE": str(testbed.folder / "ca.crt"),
    }
    _make_credentials(testbed)
    _start_runtime(testbed)
    with ThreadPoolExecutor() as pool:
        imported = pool.submit(_import_images, testbed, archive)
        _start_api(testbed)
        _start_controllers(testbed)
        _start_node(testbed)
        _start_proxy(testbed)
        imported.result()
    # No pod is admitted, or can start, without these.
    testbed.until("kubectl", "get", "serviceaccount/default", "configmap/kube-root-ca.crt")


def _make_credentials(testbed):
    """One certificate, an administrator's, serves every component."""
    request = [program("openssl", "openssl"), "req", "-x509", "-noenc", "-newkey", "rsa:2048"]
    authority = ["-subj", "/CN=authority", "-addext", "keyUsage=keyCertSign"]
    testbed.run(*request, *authority, "-keyout", "ca.key", "-out", "ca.crt")
    admin = ["-subj", "/O=system:masters/CN=admin", "-CA", "ca.crt", "-CAkey", "ca.key"]
    admin += ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    admin += ["-addext", "basicConstraints=CA:FALSE"]
    testbed.run(*request, *admin, "-keyout", "admin.key", "-out", "admin.crt")
    cluster = {"server": _URL, "certificate-authority": f"{testbed.folder}/ca.crt"}
    user = {"client-certificate": f"{testbed.folder}/admin.crt"}
    user["client-key"] = f"{testbed.folder}/admin.key"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "gardu", "cluster": cluster}],
        "users": [{"name": "admin", "user": user}],
        "contexts": [{"name": "gardu", "context": {"cluster": "gardu", "user": "admin"}}],
        "current-context": "gardu",
    }
    testbed.write("kubeconfig", config)


def _start_runtime(testbed):
    plugins = os.path.dirname(program("host-local", "containernetworking-plugins", _CNI_FOLDERS))
    addresses = {"type": "host-local", "subnet": PODS, "dataDir": f"{testbed.folder}/addresses"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    settings = f"""
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{server_images.SANDBOX_IMAGE}"
cni.conf_dir = "{testbed.write("cni/pods.conflist", network).parent}"
cni.bin_dir = "{plugins}"
# Not every root may lower the score.
restrict_oom_score_adj = true
"""
    testbed.keep_writes_private("/var/lib")
    containerd.start(testbed, settings)


def _import_images(testbed, archive):
    ctr_images = ["ctr", "--namespace=k8s.io", "images"]
    testbed.run(*ctr_images, "import", archive)
    # containerd shows an image to the kubelet a moment after it has it.
    for name in server_images.POD_IMAGES:
        shown = f'name=="{name}",labels."io.cri-containerd.image"==managed'
        testbed.until(*ctr_images, "list", "--quiet", shown, prints=name)


def _start_api(testbed):
    testbed.start("etcd", "etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    testbed.start(
        "api",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        f"--advertise-address={ADDRESS}",
        f"--service-cluster-ip-range={_SERVICES}",
        "--authorization-mode=RBAC",
        "--client-ca-file=ca.crt",
        "--tls-cert-file=admin.crt",
        "--tls-private-key-file=admin.key",
        "--kubelet-client-certificate=admin.crt",
        "--kubelet-client-key=admin.key",
        "--kubelet-preferred-address-types=InternalIP",
        f"--service-account-issuer={_URL}",
        "--service-account-key-file=admin.key",
        "--service-account-signing-key-file=admin.key",
    )
    testbed.until("kubectl", "get", "--raw=/readyz")


def _start_controllers(testbed):
    alone = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
    testbed.start("scheduler", "kube-scheduler", *alone)
    testbed.start(
        "controllers",
        "kube-controller-manager",
        *alone,
        "--root-ca-file=ca.crt",
        "--service-account-private-key-file=admin.key",
        f"--flex-volume-plugin-dir={testbed.folder}/plugins",
        "--node-monitor-period=1s",
    )


def _start_node(testbed):
    testbed.keep_writes_private("/var/log")
    # The kubelet does not start unless it reads these values, or can write them.
    expected = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0}
    expected |= {"kernel/panic": 10, "kernel/panic_on_oops": 1}
    expected |= {"kernel/keys/root_maxkeys": 1_000_000, "kernel/keys/root_maxbytes": 25_000_000}
    for name, value in expected.items():
        testbed.replace_file(f"/proc/sys/{name}", str(value))
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{testbed.folder}/ca.crt"}},
        "containerRuntimeEndpoint": f"unix://{containerd.SOCKET}",
        "volumePluginDir": f"{testbed.folder}/plugins",
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "nodeStatusUpdateFrequency": "1s",
        "volumeStatsAggPeriod": "2s",  # A pod over its disk limit is noticed only after this.
        # A nearly full disk must cost neither pods nor images, which cannot be pulled again.
        "evictionHard": {"nodefs.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    testbed.start(
        "kubelet",
        "kubelet",
        "--kubeconfig=kubeconfig",
        f"--config={testbed.write('kubelet.json', settings)}",
        f"--root-dir={testbed.folder}/kubelet",
        f"--hostname-override={_NODE}",
        f"--node-ip={ADDRESS}",
    )
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": _GPUS}}})
    testbed.until("kubectl", "patch", "node", _NODE, "--subresource=status", "--patch", gpus)
    taints_and_gpus = r"--output=jsonpath={.spec.taints}{.status.allocatable.nvidia\.com/gpu}"
    testbed.until("kubectl", "get", "node", _NODE, taints_and_gpus, prints=_GPUS)


def _start_proxy(testbed):
    """So that a Service's address leads to its pods."""
    program("iptables", "iptables", SBIN)
    testbed.run("ip", "route", "add", _SERVICES, "dev", "lo", "src", ADDRESS)
    # The zeros leave the kernel's settings alone.
    settings = ["--conntrack-max-per-core=0", "--oom-score-adj=0", f"--hostname-override={_NODE}"]
    testbed.start("proxy", "kube-proxy", "--kubeconfig=kubeconfig", *settings)
