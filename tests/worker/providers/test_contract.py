"""What every provider has to do, and then what is special to each."""

import json

import pytest

from tests.support import live_volume
from tests.support.endpoints import chat, deploy_echo, openai_client
from tests.support.inside import Inside
from tests.support.jobs import await_job, await_log, log_of, run
from tests.support.processes import eventually, gardu
from tests.support.stacks import CREDIT_IDR, PRICE_IDR
from tests.support.wheels import wheel
from tests.testbeds.commands import run as call
from tests.worker.providers.rigs import ssh_servers

# The nodes meet where torchrun's would, and add up their ranks plus one.
RENDEZVOUS = """
import os, socket, time
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    server = socket.create_server(("", master[1]))
    others = [int(server.accept()[0].recv(1)) for _ in range(1, int(os.environ["NNODES"]))]
    open(os.environ["GARDU_OUTPUT_DIR"] + "/sum", "w").write(str(1 + sum(others)))
else:
    while (link := socket.socket()).connect_ex(master):
        time.sleep(0.05)
    link.send(b"2")
"""


def test_a_job_outlives_the_workers_death_and_runs_to_its_bill(site, tmp_path):
    gate, client = tmp_path / "gate", site.customer()
    # Like SSH, these two start each machine by itself, and know nothing of gangs.
    nodes, total = (1, "1") if site.rig.name in ("ec2", "command") else (2, "3")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/sum.py").write_text(RENDEZVOUS)
    spec = site.rig.held_up(gate)
    site.admin.apply_pool(spec)
    assert site.machine_ids() == []
    code = client.upload_code(tmp_path / "code").id
    # Node 0 starts the other's part, over the job's own ssh.
    steps = {"command": "srun python sum.py", "launch": "head"}
    job = client.submit(steps | {"nodes": nodes, "code": code})
    wanted = 1 if site.rig.name in ("slurm", "kubernetes") else nodes
    made = eventually(lambda: len(ids := site.machine_ids()) == wanted and ids)
    site.services["up"].kill()
    site.start()
    assert (client.job(job.id).state, site.machine_ids()) == ("provisioning", made)
    gate.touch()

    job = client.wait(job.id)
    assert job.state == "succeeded", (job.reason, site.admin.pool("p"), log_of(client, job))
    [attempt] = job.attempts
    ran_seconds = (attempt.ended_at - attempt.started_at).total_seconds()
    assert len(set(attempt.nodes)) == nodes
    assert 0 <= job.gpu_seconds / nodes - ran_seconds < 1
    assert job.cost_idr == job.gpu_seconds * PRICE_IDR // 3600 > 0
    assert client.wallet().available_idr == CREDIT_IDR - job.cost_idr
    assert [file.read_text() for file in client.download(job.id, tmp_path / "out")] == [total]
    site.await_empty()
    for value in spec.get("credentials", {}).values():
        stored = b"".join(file.read_bytes() for file in site.data_dir.glob("gardu.db*"))
        assert value.strip()[-60:].encode() not in stored


def test_a_cancel_during_provisioning_leaks_nothing(site, tmp_path):
    site.admin.apply_pool(site.rig.held_up(tmp_path / "never"))
    client = site.customer()
    job = client.submit({"command": "true", "nodes": 2})
    eventually(site.machine_ids)
    assert client.cancel(job.id).state == "cancelled"
    site.await_empty()
    assert client.wallet().available_idr == CREDIT_IDR


def test_a_node_that_never_comes_up_costs_nothing(site):
    site.admin.apply_pool(site.rig.broken())
    client = site.customer()
    job, _ = run(client, "true")
    assert (job.state, job.reason.code, job.cost_idr) == ("failed", "provision_failed", 0)
    assert client.wallet().available_idr == CREDIT_IDR
    said = {"ssh": "no driver", "slurm": "no driver", "kubernetes": "ImagePullBackOff"}
    assert (why := said.get(site.rig.name, "within 3s")) in site.admin.pool("p").last_error
    assert why not in job.reason.message
    site.await_empty()


def test_the_sweep_ends_a_stray_of_ours_and_never_anothers(site, tmp_path):
    spec = site.rig.held_up(tmp_path / "never")
    site.admin.apply_pool(spec | {"max_nodes": 0})
    site.clear()
    [(mark,)] = site.query("SELECT mark FROM installation")
    provider = site.provider(spec)
    ours, theirs = (site.order(f"gardu-{m}-0123456789", n) for n, m in enumerate([mark, "0" * 8]))
    for order in (ours, theirs, ours):
        provider.create(order)
    assert site.machine_ids() == sorted([ours.machine.id, theirs.machine.id])
    site.admin.apply_pool(spec)
    eventually(lambda: ours.machine.id not in site.machine_ids())
    site.clear()
    assert site.machine_ids() == [theirs.machine.id]
    for order in (theirs, theirs, ours):
        provider.destroy(order.machine)
    eventually(lambda: not site.machine_ids())


@pytest.mark.provider("ssh")
def test_a_host_with_another_key_is_sent_nothing_and_the_next_is_used(site):
    spec, servers = site.rig.pool(min_nodes=1), site.rig.servers
    spec["ssh"]["hosts"][0]["host_key"] = servers[1].host["host_key"]
    accepted = servers[0].service.log_file.read_text().count("Accepted")
    site.admin.apply_pool(spec)
    eventually(lambda: site.node_states()["host-1"] == "ready")
    assert "does not have the host_key" in site.admin.node("host-0").reason
    assert servers[0].service.log_file.read_text().count("Accepted") == accepted
    site.admin.apply_pool(site.rig.pool())


@pytest.mark.provider("ec2")
def test_an_instance_is_in_jakarta_with_its_metadata_kept_from_containers(site, tmp_path):
    site.admin.apply_pool(site.rig.held_up(tmp_path / "never") | {"min_nodes": 1})
    eventually(site.machine_ids)
    [instance] = [found for found in site.rig.instances() if found["State"]["Name"] == "running"]
    options = instance["MetadataOptions"]
    assert instance["Placement"]["AvailabilityZone"].startswith("ap-southeast-3")
    assert (options["HttpTokens"], options["HttpPutResponseHopLimit"]) == ("required", 1)
    [volume] = site.rig.client.describe_volumes(
        VolumeIds=[instance["BlockDeviceMappings"][0]["Ebs"]["VolumeId"]]
    )["Volumes"]
    assert (volume["Size"], volume["Encrypted"]) == (100, True)


@pytest.mark.provider("slurm", "kubernetes")
def test_a_job_cannot_reach_its_agent_or_the_engine_and_keeps_its_checkpoints(site):
    site.admin.apply_pool(site.rig.pool())
    look = """
        set +e +o pipefail  # What it looks for must be missing.
        [ $GARDU_ATTEMPT = 2 ] || { echo kept >$GARDU_CHECKPOINT_DIR/x; exit 1; }
        cat $GARDU_CHECKPOINT_DIR/x
        echo "user $(id -u), siblings $(ls $GARDU_CHECKPOINT_DIR/.. | grep -c job_)"
        cat /var/lib/gardu-agent/credential /tmp/*/credential /proc/*/environ 2>/dev/null |
            grep -ac -e node_ -e join_
        ls -d /run/munge /var/run/secrets 2>/dev/null | wc -l
    """
    job, log = run(site.customer(), look, retries=1)
    siblings = int(site.rig.name == "kubernetes")  # Its own.
    assert job.state == "succeeded", job.reason
    assert log.splitlines()[-4:] == ["kept", f"user 61000, siblings {siblings}", "0", "0"]
    assert len({attempt.nodes[0] for attempt in job.attempts}) == 2
    site.await_empty()
    assert site.query("SELECT 1 FROM nodes WHERE credential_hash IS NOT NULL") == []


def folder_of(site, client, volume):
    top = "pod-volumes" if site.rig.name == "kubernetes" else "volumes"
    return site.rig.shared / top / client.org_id / volume.id


def await_removal(site, folder):
    eventually(lambda: not folder.exists(), "the folder's removal")
    eventually(lambda: not site.rig.ask("get", "pods", "-lgardu/erases", "-oname"), "its pod's end")
    assert site.admin.pool("p").last_error is None


@pytest.mark.provider("slurm", "kubernetes")
def test_a_volume_is_a_shared_folder_and_a_later_job_gets_it_with_the_checkpoints(site, tmp_path):
    site.admin.apply_pool(site.rig.pool())
    client = site.customer()

    def is_the_jobs_own_folder(volume):
        folder = folder_of(site, client, volume)
        assert (folder / "files/whole").read_text() == "half"
        assert {own.stat().st_mode & 0o777 for own in folder.parent.iterdir()} == {0o711}

    [first] = live_volume.check(
        client,
        tmp_path,
        live_volume.AS_TWO_NODES,
        then="echo checkpoint >$GARDU_CHECKPOINT_DIR/x",
        meanwhile=is_the_jobs_own_folder,
    )
    folder = folder_of(site, client, client.volumes.get("data"))
    other = folder_of(site, client, client.volumes.create("other"))
    # The one that it may only read must not be in reach beside the one that it may write to.
    look = f"test ! -e $GARDU_VOLUME_OTHER/../../{folder.name}; "
    look += "cat $GARDU_VOLUME_DATA/from-1 $GARDU_RESUME_DIR/x"
    _, log = run(client, look, volumes=["data:ro", "other"], resume_from=first.id)
    assert log.splitlines()[-2:] == ["side 1", "checkpoint"]
    if site.rig.name == "kubernetes":  # On Slurm, that waits for the pool's next job.
        client.volumes.delete("data")
        await_removal(site, folder)
        assert other.exists()


@pytest.mark.provider("slurm", "kubernetes")
def test_a_dev_machine_has_its_home_and_a_failed_job_is_kept_with_it(site):
    site.admin.apply_pool(site.rig.pool())
    client = site.customer()
    client.volumes.create("home")
    machine = client.submit({"kind": "dev", "name": "lab", "volumes": ["home"]})
    await_job(client, machine, lambda: list(client.volumes.entries("home")), "its home")
    look = 'echo mine >note; whoami; test "$(getent passwd gardu | head -1 | cut -d: -f6)" = ~'
    assert Inside(site, client, machine).output(look) == "gardu\n"
    client.cancel(machine.id)
    assert client.wait(machine.id).cost_idr > 0
    site.await_empty()

    command = "cp $GARDU_VOLUME_HOME/work/note left; exit 7"
    job = client.submit({"command": command, "volumes": ["home"], "keep_on_failure": "1h"})
    await_log(client, job, "is kept until")
    assert Inside(site, client, job).output("cat left") == "mine\n"
    client.cancel(job.id)
    job = client.wait(job.id)
    assert (job.state, job.reason.code, job.exit_code) == ("failed", "job_failed", 7)
    assert (job.cost_idr > 0, job.refunded_idr) == (True, 0)
    site.await_empty()


@pytest.mark.provider("kubernetes")
def test_erasure_reaches_the_shared_claim_and_the_hosts_caches(site, tmp_path):
    site.admin.apply_pool(site.rig.pool(cache_dir=str(tmp_path / "cache")))
    client = site.customer()
    job, _ = run(client, "echo secret >$GARDU_CHECKPOINT_DIR/x")
    site.await_empty()
    shared, cache = site.rig.shared, tmp_path / "cache"
    own = [shared / "checkpoints" / job.id, shared / "packages" / client.org_id]
    own.append(cache / client.org_id)
    assert all(folder.exists() for folder in own)
    others = [folder.with_name("another") for folder in own]
    for folder in others:
        folder.mkdir()
    erased = gardu("admin", "erase-org", client.org_id, "--yes", "--data-dir", site.data_dir)
    assert erased.returncode == 0, erased.stderr
    eventually(lambda: not site.query("SELECT 1 FROM pool_leftovers WHERE erased_at"), "erasure")
    assert [folder.exists() for folder in (*own, *others)] == [False] * 3 + [True] * 3


@pytest.mark.provider("slurm")
def test_a_gang_is_one_allocation_with_gres_and_its_end_is_the_platforms_fault(site):
    [login], credentials = ssh_servers(site.rig, 1)
    (login.home / ".bashrc").write_text(call("sh", "-c", "export -p | grep SLURM_CONF").stdout)
    spec = site.rig.pool(credentials=credentials)
    spec["slurm"]["login"] = login.host
    site.admin.apply_pool(spec)
    client = site.customer()
    job = client.submit(
        {"command": "echo up; sleep 600", "nodes": 2, "gpus_per_node": 3, "max_runtime": "1h"}
    )
    await_log(client, job, "up", 2)
    [line] = call("squeue", "--noheader", "--format=%i %D %b %l").stdout.splitlines()
    assert line.split()[1:] == ["2", "gres:gpu:3", "10:01:00"]
    call("scancel", line.split()[0])
    job = client.wait(job.id)
    assert (job.reason.code, job.refunded_idr) == ("node_lost", job.cost_idr)
    site.await_empty()


@pytest.mark.provider("kubernetes")
def test_a_gang_that_is_partly_placed_is_released_and_waits(site):
    site.admin.apply_pool(site.rig.changed(gang_timeout=1))
    client = site.customer()
    job = client.submit({"command": "true", "nodes": 2, "gpus_per_node": 5})

    def pods():
        return json.loads(site.rig.ask("get", "pods", "-ojson"))["items"]

    first = eventually(lambda: len(found := pods()) == 2 and found)
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in first]
    assert [limit.pop("nvidia.com/gpu") for limit in limits] == ["5", "5"]
    assert limits[0].keys() == {"cpu", "memory", "ephemeral-storage"}
    eventually(lambda: client.job(job.id).attempts[0].reason)
    names = {pod["metadata"]["name"] for pod in first}
    eventually(lambda: not names & {pod["metadata"]["name"] for pod in pods()})
    waiting = client.job(job.id)
    assert waiting.state in ("queued", "provisioning")
    assert (waiting.attempts[0].reason.code, waiting.cost_idr) == ("no_capacity", 0)
    assert "only 1 of its 2 pods" in site.admin.pool("p").last_error
    client.cancel(job.id)
    site.await_empty()


@pytest.mark.provider("kubernetes")
def test_a_customers_image_needs_the_operators_leave_and_its_failure_is_the_jobs(site):
    site.admin.apply_pool(site.rig.pool())
    client, spec = site.customer(), {"command": "true", "image": "127.0.0.1:1/absent"}
    with pytest.raises(Exception, match="no cpu node runs containers"):
        client.submit(spec)
    site.admin.apply_pool(site.rig.changed(customer_images=True))
    assert client.wait(client.submit(spec).id).reason.code == "image_error"


@pytest.mark.provider("kubernetes")
def test_a_pod_installs_only_wheels_from_the_index_and_keeps_them_for_the_next(site, tmp_path):
    site.admin.apply_pool(site.rig.pool())
    client = site.customer()
    folder = folder_of(site, client, client.volumes.create("data"))
    refused, _ = run(client, "true", requirements=["./mine"], volumes=["data"])
    assert (refused.reason.code, refused.cost_idr) == ("requirements_failed", 0)
    assert (folder / "files").exists()
    client.volumes.delete("data")
    job, log = run(client, "python -c 'import rich'", requirements=["rich"])
    assert (job.state, "are installed." in log) == ("succeeded", True), job.reason
    wheel(tmp_path, "salam", 1)
    command, code = "pip install -q --no-index *.whl; salam", client.upload_code(tmp_path).id
    job, log = run(client, command, code=code, requirements=["rich"])
    assert ("are cached." in log, log.endswith("salam 1\n")) == (True, True), (job.reason, log)
    assert client.software(job.id).installed == ["salam"]
    await_removal(site, folder)  # Though no job ever ran on it.


@pytest.mark.provider("slurm")
def test_a_job_past_the_partitions_time_limit_fails_at_once(site):
    site.admin.apply_pool(site.rig.pool())
    call("scontrol", "update", "PartitionName=gpu", "MaxTime=60")
    try:
        job, _ = run(site.customer(), "true", max_runtime="2h")
    finally:
        call("scontrol", "update", "PartitionName=gpu", "MaxTime=UNLIMITED")
    assert (job.reason.code, "PartitionTimeLimit" in job.reason.message) == ("unschedulable", True)


@pytest.mark.provider("slurm", "kubernetes")
def test_the_engine_names_its_host_and_keeps_off_one_that_is_cordoned(site):
    site.admin.apply_pool(site.rig.pool())
    client, hosts = site.customer(), []
    for cordoned in "{}", '{"node1": "broken"}':
        site.query(f"UPDATE pools SET cordoned_hosts = '{cordoned}'")
        job = client.submit({"command": "echo up; sleep 600"})
        if hosts and site.rig.name == "kubernetes":  # It has no other.
            eventually(lambda: "node affinity" in site.rig.ask("get", "pods", "-ojson"))
        else:
            await_log(client, job, "up")
            hosts += site.query("SELECT host FROM nodes WHERE host IS NOT NULL")
        client.cancel(job.id)
        site.await_empty()
    assert hosts == [("node1",), ("node2",)][: 1 + (site.rig.name == "slurm")]


@pytest.mark.provider("slurm", "kubernetes")
def test_a_first_request_brings_up_a_node_and_a_replica_that_its_owner_can_enter(site):
    site.admin.apply_pool(site.rig.pool())
    client = site.customer()
    deploy_echo(client, min_replicas=0, command="exec python plain.py")
    answer = chat(openai_client(site.url, client.key))
    assert answer.choices[0].message.content == "plain"
    inside = Inside(site, client, client.job(answer.id))
    # In a pod, the agent is root and has the node's credential.
    user, job_id = inside.output("id -u; echo $GARDU_JOB_ID$GARDU_JOIN_TOKEN").split()
    assert (job_id, user == "0" and site.rig.name == "kubernetes") == (answer.id, False)
    assert inside.exec("tty", options=["-t"]).stdout.startswith("/dev/pts/")
    assert "(plain.py:" in gardu("stacks", answer.id, "--timeout=120", **inside.env).stdout
    client.endpoints.delete("echo")
    assert client.wait(answer.id).cost_idr > 0
    site.await_empty()
