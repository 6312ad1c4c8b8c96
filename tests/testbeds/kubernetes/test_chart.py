"""The chart, in a namespace that admits only `restricted` pods. Its servers are outside."""

import json
import os
import secrets
from contextlib import closing
from urllib.parse import unquote, urlsplit

import psycopg
import pytest

from tests.support.processes import eventually
from tests.support.servers import Redis, Seaweed
from tests.testbeds import server_images
from tests.testbeds.commands import run
from tests.testbeds.installed import PATIENT, Installed
from tests.testbeds.kubernetes.helm import helm
from tests.testbeds.kubernetes_cluster import PODS
from tests.testbeds.testbed import ADDRESS

pytestmark = pytest.mark.timeout(1200)


class Release:
    def __init__(self, database_url):
        self.database_url, self._namespace = database_url, f"test-{secrets.token_hex(4)}"
        self.values = {"image": server_images.SERVER_IMAGE, "existingSecret": "gardu"}
        self.values |= {name: {"replicas": 1} for name in ("api", "worker", "metering")}
        self.values["ingress"] = {"host": "gardu.example.com", "tlsSecret": "tls"}
        self.kubectl("create", "namespace", self._namespace)
        standard = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", self._namespace, standard)
        self.kubectl("wait", "--for=create", "configmap/kube-root-ca.crt", "--timeout=3m")

    def kubectl(self, *arguments, **options):
        return run("kubectl", f"--namespace={self._namespace}", *arguments, **options).stdout

    def create(self, kind, name, **fields):
        item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "--filename=-", input=json.dumps(item))

    def deploy(self, *, check=True, **changes):
        options = ["--install", f"--namespace={self._namespace}", "--wait", "--timeout=8m"]
        return helm("upgrade", self.values | changes, *options, check=check)

    def platform(self, folder):
        address = self.kubectl("get", "service/gardu-api", "--output=jsonpath={.spec.clusterIP}")
        admin = ["exec", "deploy/gardu-api", "--", "gardu", "admin"]
        return Installed(folder, f"http://{address}:8470", lambda *a: self.kubectl(*admin, *a))

    def pods(self):
        """The image and the count of restarts of each."""
        pods = json.loads(self.kubectl("get", "pods", "--output=json"))["items"]
        states = (state for pod in pods for state in pod["status"].get("containerStatuses", ()))
        return [(state["image"], state["restartCount"]) for state in states]

    def remove(self):
        print(self.kubectl("get", "events"), self.kubectl("get", "pods"))
        print(self.kubectl("logs", "--selector=app.kubernetes.io/name=gardu", check=False))
        self.kubectl("delete", "deployments,jobs", "--all", "--cascade=foreground")


def for_pods(url):
    return url.replace("127.0.0.1", ADDRESS)


@pytest.fixture(scope="module")
def _node():
    """Passes pods on to the servers that listen on its loopback."""
    run("sysctl", "net.ipv4.conf.all.route_localnet=1")
    match = f"-s {PODS} -p tcp --dport 10000:19999"  # Where free_port chooses.
    run(*f"iptables -t nat -A PREROUTING {match} -d {ADDRESS} -j DNAT --to 127.0.0.1".split())
    run(*f"iptables -t nat -A INPUT {match} -d 127.0.0.1 -j SNAT --to 127.0.0.1".split())


@pytest.fixture
def release(_node, postgres, tmp_path):
    with closing(Redis(tmp_path)) as redis:
        release = Release(postgres.new_database())
        data = {"GARDU_DATABASE_URL": for_pods(release.database_url)}
        data |= {"GARDU_REDIS_URL": for_pods(redis.url), "GARDU_ENCRYPTION_KEY": "k" * 32}
        release.create("Secret", "gardu", stringData=data)
        yield release
        release.remove()


@pytest.fixture
def bucket(release, tmp_path_factory):
    with closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as seaweed:
        url = urlsplit(for_pods(seaweed.url))
        key = {"AWS_ACCESS_KEY_ID": url.username, "AWS_SECRET_ACCESS_KEY": unquote(url.password)}
        release.kubectl("patch", "secret/gardu", "--patch", json.dumps({"stringData": key}))
        release.values["store"] = {"bucket": f"s3://{url.hostname}{url.path}?{url.query}"}
        yield seaweed


def test_a_job_runs_to_its_bill_and_another_through_an_upgrade(release, bucket, tmp_path):
    release.values |= {"api": {"replicas": 2}, "settings": PATIENT}
    release.deploy()
    assert release.pods() == [(server_images.SERVER_IMAGE, 0)] * 4
    with release.platform(tmp_path) as platform:
        platform.join("gpu-1")
        customer, job = platform.run_to_its_bill()
        assert bucket.keys("")
        with platform.a_job_goes_on():
            release.deploy(image=server_images.NEXT_IMAGE)
            # A pod that had started before the migration would have crashed once.
            eventually(lambda: release.pods() == [(server_images.NEXT_IMAGE, 0)] * 4, "new pods")
        with psycopg.connect(release.database_url) as database:
            [(revision,)] = database.execute("SELECT version_num FROM alembic_version")
        assert revision == server_images.NEXT_REVISION
        platform.assert_kept(customer, job)


def test_a_claim_is_a_store_too(release, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    os.chown(store, 10001, 10001)
    shared, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
    volume = shared | {"capacity": size, "hostPath": {"path": str(store)}}
    release.create("PersistentVolume", "store", spec=volume)
    release.create(
        "PersistentVolumeClaim", "store", spec=shared | {"resources": {"requests": size}}
    )
    release.deploy(store={"existingClaim": "store"})
    with release.platform(tmp_path) as platform:
        platform.join("gpu-1")
        platform.run_to_its_bill()
    assert list(store.glob("blobs/*"))


def test_it_looks_at_the_secret_and_the_claim_before_it_starts_anything(release):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    release.create("PersistentVolumeClaim", "disk", spec=spec)
    release.values["store"] = {"existingClaim": "disk"}
    assert "no ReadWriteMany claim disk" in release.deploy(check=False).stderr
    refused = release.deploy(check=False, existingSecret="other")
    assert "no Secret other with GARDU_DATABASE_URL" in refused.stderr
    assert release.pods() == []
