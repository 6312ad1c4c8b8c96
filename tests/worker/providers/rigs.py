"""For each provider, the real thing to run it against, and a pool that uses it."""

import base64
import getpass
import os
import sys
import sysconfig
import threading
from contextlib import ExitStack
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from gardu_worker.providers import bootstrap
from tests.support.jobs import wait_for_file
from tests.support.processes import (
    FAST_START,
    ROOT,
    Service,
    clean_env,
    eventually,
    free_port,
    program,
)
from tests.testbeds.commands import run

SCRIPTS = Path(sysconfig.get_path("scripts"))
# The uploaded wheel is really installed. Its dependencies are borrowed, so no index is needed.
BORROWED = os.pathsep.join([FAST_START["PYTHONPATH"], sysconfig.get_path("purelib")])
PYTHON = os.path.realpath(sys.executable)
# Or pip would compare all the borrowed packages with each other. It reads this 0 as "do not warn".
PIP_SETTINGS = "PIP_NO_INDEX=1 PIP_COMPILE=0 PIP_NO_WARN_CONFLICTS=0"
SETUP = f"export {PIP_SETTINGS} PYTHONPATH={BORROWED} REAL_PYTHON={PYTHON}"
PROGRAMS = Path(__file__).parent / "programs"


class Rig:
    python = str(PROGRAMS / "python-without-ensurepip")

    def __init__(self, folder):
        self.folder, self.exits = folder, ExitStack()
        self.server_env = {}

    def pool(self, before="", **changes):
        """`before` is shell that runs before the agent does."""
        spec = {"name": "p", "provider": self.name, "gpu_type": "cpu", "gpus_per_node": 2}
        spec |= {"max_nodes": 2, "idle_timeout": 0} | self.own_keys(before)
        return spec | changes

    def held_up(self, gate):
        return self.pool(wait_for_file(gate))

    def broken(self):
        return self.pool("echo no driver here; exit 1", boot_timeout=3)

    def bare_metal(self, before, **block):
        block = block | {"python": self.python, "setup": f"{before}\n{SETUP}"}
        return {"runtime": "sandbox", "expose": [sys.prefix], self.name: block}


def end_machine(home):
    if (home / "gardu/machine").exists():
        script = bootstrap.end({"provider": "p", "p": {"folder": "gardu"}}, machine_in(home))
        run("sh", input=script, env=clean_env(HOME=home))


def machine_in(home):
    return (home / "gardu/machine").read_text().strip()


class Sshd:
    def __init__(self, folder, key_file):
        sshd = program("sshd", "openssh-server", ["/usr/sbin"])
        self.home, self.port = folder, free_port()
        folder.mkdir()
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        options = [f"ListenAddress=127.0.0.1:{self.port}", f"AuthorizedKeysFile={key_file}.pub"]
        options += ["StrictModes=no", "PidFile=none", f"SetEnv=HOME={folder}"]
        command = [sshd, "-De", "-f/dev/null", "-h", folder / "key", *(f"-o{o}" for o in options)]
        self.service = Service(command, folder / "sshd.txt")
        self.service.until(lambda: "listening" in self.service.log_file.read_text(), "sshd")
        self.host = {"address": "127.0.0.1", "port": self.port, "user": getpass.getuser()}
        self.host["host_key"] = (folder / "key.pub").read_text()

    def close(self):
        end_machine(self.home)
        self.service.stop()


def ssh_servers(rig, count):
    key_file = rig.folder / "id"
    run(program("ssh-keygen", "openssh-client"), "-q", "-t", "ed25519", "-N", "", "-f", key_file)
    servers = [Sshd(rig.folder / f"host-{n}", key_file) for n in range(count)]
    for server in servers:
        rig.exits.callback(server.close)
    return servers, {"private_key": key_file.read_text()}


class SshRig(Rig):
    name = "ssh"
    python = PYTHON  # All three providers run one script, and this one runs the whole of it.

    def __init__(self, folder):
        super().__init__(folder)
        self.servers, self.credentials = ssh_servers(self, 2)

    def own_keys(self, before):
        hosts = [server.host | {"name": server.home.name} for server in self.servers]
        return self.bare_metal(before, hosts=hosts) | {"credentials": self.credentials}

    def broken(self):
        return self.pool("echo no driver here; exit 1")


class Ec2Rig(Rig):
    """moto stands in for AWS. Each instance's user data is run here, as cloud-init would."""

    name = "ec2"

    def __init__(self, folder):
        super().__init__(folder)
        patch = self.exits.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")  # They take seconds to load.
        server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
        server.start()
        self.exits.callback(server.stop)
        self.url = f"http://127.0.0.1:{port}"
        self.credentials = {"access_key_id": "testing", "secret_access_key": "not-a-real-key"}
        keys = {f"aws_{name}": value for name, value in self.credentials.items()}
        self.client = boto3.client("ec2", "ap-southeast-3", endpoint_url=self.url, **keys)
        self.image_id = self.client.register_image(Name="debian")["ImageId"]
        stop = threading.Event()
        thread = threading.Thread(target=self._boot_instances, args=[stop])
        thread.start()
        self.exits.callback(lambda: [end_machine(home) for home in folder.glob("i-*")])
        self.exits.callback(thread.join)
        self.exits.callback(stop.set)

    def own_keys(self, before):
        block = {"image_id": self.image_id, "instance_type": "g5.xlarge", "disk_gib": 100}
        keys = self.bare_metal(before, endpoint_url=self.url, **block)
        return keys | {"credentials": self.credentials}

    def instances(self):
        return [i for r in self.client.describe_instances()["Reservations"] for i in r["Instances"]]

    def _boot_instances(self, stop):
        while not stop.wait(0.5):
            for instance in self.instances():
                home = self.folder / instance["InstanceId"]
                if instance["State"]["Name"] != "running":
                    end_machine(home)
                elif not home.exists():
                    home.mkdir()
                    found = self.client.describe_instance_attribute(
                        InstanceId=home.name, Attribute="userData"
                    )
                    script = base64.b64decode(found["UserData"].get("Value", "")).decode()
                    run("sh", input=script, env=clean_env(HOME=home))


class CommandRig(Rig):
    name = "command"

    def __init__(self, folder):
        super().__init__(folder)
        self.server_env = {"provider_dir": PROGRAMS}
        self.exits.callback(lambda: [end_machine(home) for home in folder.glob("gardu-*")])

    def own_keys(self, before):
        keys = self.bare_metal(before, program="folders", env={"CLOUD": str(self.folder)})
        return keys | {"credentials": {"PASSWORD": "open sesame"}}


class SlurmRig(Rig):
    name = "slurm"

    def __init__(self, folder):
        super().__init__(folder)
        self.shared = folder / "shared"

    def own_keys(self, before):
        block = {"gardu": str(SCRIPTS / "gardu"), "setup": before, "options": ["--partition=gpu"]}
        return {"slurm": block, "gpus_per_node": 8, "shared_dir": str(self.shared)}

    def broken(self):
        return self.pool("echo no driver here; exit 1")


class KubernetesRig(Rig):
    name = "kubernetes"

    def __init__(self, folder):
        super().__init__(folder)
        run("kubectl", "apply", "-f", ROOT / "deploy/kubernetes-pool.yaml")
        self.shared = folder / "shared"
        self.shared.mkdir()
        run("kubectl", "apply", "-f", "-", input=_VOLUME.format(folder=self.shared))
        token = eventually(
            lambda: self.ask("get", "secret/gardu-worker", "-ojsonpath={.data.token}")
        )
        self.credentials = {"token": base64.b64decode(token).decode()}
        eventually(lambda: self.ask("get", "serviceaccount/default", "--ignore-not-found"))
        self.exits.callback(self.ask, "delete", "pv/shared")
        self.exits.callback(self.ask, "delete", "pods,pvc", "--all")

    def ask(self, *arguments):
        return run("kubectl", "--namespace=gardu", *arguments).stdout

    def own_keys(self, before):
        block = {"url": os.environ["TEST_KUBERNETES_URL"], "host_network": True}
        block["ca_certificate"] = Path(os.environ["TEST_KUBERNETES_CA_FILE"]).read_text()
        block["shared_claim"] = "shared"
        block["extra_resources"] = {"cpu": "900m"}  # One GPU's share of this machine is too slow.
        keys = {"gpus_per_node": 8, "image": os.environ["TEST_JOB_IMAGE"], "kubernetes": block}
        return keys | {"credentials": self.credentials}

    def changed(self, **block):
        spec = self.pool()
        return spec | {"kubernetes": spec["kubernetes"] | block}

    def held_up(self, gate):
        """Its pods wait for a node with a label, which the gate's opening gives."""

        def open_gate():
            while not (gate.exists() or is_over.wait(0.2)):
                pass
            self.ask("label", "node", "--all", "--overwrite", f"gate={gate.parent.name}")

        is_over = threading.Event()
        (thread := threading.Thread(target=open_gate)).start()
        self.exits.callback(thread.join)
        self.exits.callback(is_over.set)
        # With no machine to take a share of, the pool must give the figures.
        figures = {"memory_gib_per_gpu": 1, "disk_gib_per_gpu": 1}
        return self.changed(node_selector={"gate": gate.parent.name}, **figures)

    def broken(self):
        return self.pool(image="127.0.0.1:1/absent")


_VOLUME = """
apiVersion: v1
kind: PersistentVolume
metadata: {{name: shared}}
spec: {{capacity: {{storage: 1Gi}}, accessModes: [ReadWriteMany], hostPath: {{path: {folder}}}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{name: shared, namespace: gardu}}
spec:
  volumeName: shared
  accessModes: [ReadWriteMany]
  resources: {{requests: {{storage: 1Gi}}}}
"""
RIGS = {rig.name: rig for rig in (SshRig, Ec2Rig, CommandRig, SlurmRig, KubernetesRig)}
