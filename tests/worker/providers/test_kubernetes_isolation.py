"""On the pods' own network, which in the testbed ignores policies."""

import json
import os
import socket
import socketserver
import threading
from contextlib import suppress
from datetime import datetime

import pytest

from gardu_server.fleet.pool_networks import Verdict
from gardu_server.fleet.provisioning import Machine
from tests.support.jobs import await_log, log_of, run
from tests.support.processes import Service, eventually, free_port, program
from tests.testbeds.commands import run as call
from tests.testbeds.kubernetes_cluster import PODS
from tests.testbeds.testbed import ADDRESS

pytestmark = pytest.mark.provider("kubernetes")

MEET_BY_NAME = """python -c '
import os, socket, time
if os.environ["NODE_RANK"] == "1":
    print("met", socket.create_server(("", 7777)).accept()[0].recv(6).decode(), flush=True)
else:
    while (link := socket.socket()).connect_ex(("node-1", 7777)):
        time.sleep(0.1)
    link.send(b"node-0")
time.sleep(600)'"""


def listed(site, kind):
    return json.loads(site.rig.ask("get", kind, "-lgardu/machine", "-ojson"))["items"]


@pytest.fixture
def pod_network(site):
    """A pool off the host's network. The server is on loopback, so a relay leads pods to it."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(client, *_):
        with socket.create_connection(("127.0.0.1", site.port)) as server:
            threading.Thread(target=copy, args=[client, server], daemon=True).start()
            copy(server, client)

    with socketserver.ThreadingTCPServer((ADDRESS, 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        url = f"http://{ADDRESS}:{server.server_address[1]}"
        yield site.rig.changed(host_network=False) | {"server_url": url}
        server.shutdown()


def test_a_network_that_ignores_policies_is_found_out_and_serves_one_organisation(
    site, pod_network
):
    allowed = ["10.1.0.0/16", "[fd12::7]:9000", "localhost:8080"]
    assert (
        "not yet"
        in site.admin.apply_pool(pod_network | {"allowed_destinations": allowed}).network_problem
    )
    first, second = site.customer(), site.customer()
    job = first.submit({"command": MEET_BY_NAME, "nodes": 2})
    await_log(first, job, "met node-0")
    assert "ignores NetworkPolicies" in site.admin.pool("p").network_problem
    eventually(lambda: len(listed(site, "networkpolicies")) == 1, "the end of the check's")
    [policy], pods = listed(site, "networkpolicies"), listed(site, "pods")
    assert "10.1.0.0/16" in json.dumps(policy)
    for pod in pods:
        selector = policy["spec"]["podSelector"]["matchLabels"]
        assert selector.items() <= pod["metadata"]["labels"].items()
        assert policy["metadata"]["creationTimestamp"] <= pod["metadata"]["creationTimestamp"]

    other = second.submit({"command": "true"})
    site.admin.apply_pool(pod_network)
    eventually(lambda: "10.1.0.0/16" not in json.dumps(listed(site, "networkpolicies")))
    assert not site.rig.ask("get", "pods", f"-lgardu/org={second.org_id}", "-oname")
    first.cancel(job.id)
    assert second.wait(other.id).state == "succeeded"
    site.await_empty()
    assert listed(site, "networkpolicies") == []


def test_the_check_passes_where_only_what_its_policies_allow_gets_through(site, pod_network):
    """Rules in the testbed's own namespace stand in for a network plugin."""
    provider, check_id = site.provider(pod_network), "check"

    def rule(action, source, target, verdict):
        call("iptables", action, "FORWARD", "-s", source, "-d", target, "-j", verdict)

    def open_addresses():
        assert provider.check_network(check_id) is None
        found = [pod for pod in listed(site, "pods") if "-open-" in pod["metadata"]["name"]]
        addresses = [pod["status"]["podIP"] for pod in found if "podIP" in pod["status"]]
        return len(addresses) == 2 and addresses

    rules = [(PODS, PODS, "DROP")]
    rule("-I", *rules[0])
    try:
        client, listener = eventually(open_addresses)
        rules += [(client, listener, "ACCEPT"), (listener, client, "ACCEPT")]
        for each in rules[1:]:
            rule("-I", *each)
        assert eventually(lambda: provider.check_network(check_id)) == Verdict(None)
    finally:
        for each in rules:
            rule("-D", *each)
        provider.destroy(Machine(check_id, {}))


def test_a_pod_has_limits_and_passing_one_is_the_jobs_fault(site):
    extra = {"cpu": "900m", "ephemeral-storage": "30Mi"}
    site.admin.apply_pool(site.rig.changed(extra_resources=extra))
    client = site.customer()
    fill = "head -c 40M /dev/zero >$TMPDIR/x; echo full; sleep 600"
    filler = client.submit({"command": fill})
    hog, _ = run(client, "python -c \"b'x' * 2**30\"", memory="128Mi", cpus=0.8)
    filler = client.wait(filler.id)
    for job, code, limit in (hog, "out_of_memory", "384Mi"), (filler, "disk_full", "30Mi"):
        assert (job.reason.code, job.refunded_idr) == (code, 0), job.reason
        assert limit in job.reason.message
    too_large, _ = run(client, "true", memory="900Gi")
    assert too_large.reason.code == "unschedulable"
    site.await_empty()


@pytest.fixture
def own_image(tmp_path):
    """The pool's, in a registry, since a customer's image is always pulled."""
    address = f"127.0.0.1:{free_port()}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "images")}}
    config = tmp_path / "registry.yml"
    config.write_text(json.dumps({"version": "0.1", "http": {"addr": address}, "storage": storage}))
    command = [program("docker-registry", "docker-registry"), "serve", config]
    registry = Service(command, tmp_path / "registry.log")
    registry.until(lambda: "listening" in registry.log_file.read_text(), "the registry")
    name, images = f"{address}/own:1", ["ctr", "--namespace=k8s.io", "images"]
    call(*images, "push", "--plain-http", name, os.environ["TEST_JOB_IMAGE"])
    yield name
    registry.stop()


def test_a_customers_image_is_billed_by_its_containers_and_refunded_on_kubernetess_word(
    site, own_image
):
    site.admin.apply_pool(site.rig.changed(customer_images=True))
    client, go = site.customer(), "$GARDU_CHECKPOINT_DIR/go"
    spec = {"command": f"echo up; until [ -e {go} ]; do sleep 0.1; done", "image": own_image}
    job = client.submit(spec | {"nodes": 2})
    await_log(client, job, "up", 2)
    statuses = [pod["status"] for pod in listed(site, "pods")]
    pulls = [s["initContainerStatuses"][0]["state"]["terminated"]["finishedAt"] for s in statuses]
    starts = [s["containerStatuses"][0]["state"]["running"]["startedAt"] for s in statuses]
    assert max(pulls) <= min(starts)
    (site.rig.shared / "checkpoints" / job.id / "go").touch()
    job = client.wait(job.id)
    assert (job.state, job.refunded_idr) == ("succeeded", 0), (job.reason, log_of(client, job))
    assert job.attempts[0].started_at == datetime.fromisoformat(min(starts))
    assert listed(site, "pods") == []

    job = client.submit(spec)
    await_log(client, job, "up")
    site.rig.ask("delete", "pods", "--all", "--wait=false")
    job = client.wait(job.id)
    assert (job.reason.code, job.refunded_idr) == ("node_lost", job.cost_idr)
    assert job.cost_idr > 0
    site.await_empty()
