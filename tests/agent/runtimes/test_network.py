"""Private networks, with agents on machines of their own. See tests/support/site.py."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from gardu.errors import ApiError
from gardu.protocol.agent import Phase
from gardu_agent.network.namespace import Namespace, NetworkError
from tests.agent.runtimes.test_isolation import source_package
from tests.support.jobs import await_job, await_log, log_of, run, wait_for_file
from tests.support.processes import ROOT, eventually, program
from tests.support.site import BARRED, MAIL_PORT, OTHER_PORT, PORT, PUBLIC, Site, swallow

PROXY_PORT, HUB_PORT = 3128, 8090
BLOCK = "table inet wall { chain in { type filter hook input priority 0; %s; }; }"
# Defines `reached`: which of these named places accept a connection.
REACHED = """
import json, socket
def reached(places):
    found = []
    for name, place in places.items():
        try:
            socket.create_connection(place, timeout=30).close()
            found.append(name)
        except (ConnectionRefusedError, socket.gaierror):
            pass
    return json.dumps(found)
"""
# Goes after `REACHED`. A connection that is under way as the rules change is reset, or goes silent.
KEEP_PROBING = """
import contextlib, time
while True:
    with contextlib.suppress(OSError):
        print(reached(%r))
    time.sleep(0.2)
"""
GREET = """
import os, socket, sys, threading, time
name, gate = socket.gethostname(), sys.argv[2]
server = socket.create_server(("", 8000), family=socket.AF_INET6, dualstack_ipv6=True)
def greet():
    while True:
        server.accept()[0].sendall(f"{sys.argv[1]}@{name}".encode())
threading.Thread(target=greet, daemon=True).start()
def ask(host):
    while True:
        try:
            return socket.create_connection((host, 8000)).recv(99).decode()
        except ConnectionRefusedError:
            time.sleep(0.05)
with socket.socket(type=socket.SOCK_DGRAM) as probe:  # How Ray finds its own address.
    probe.connect(("93.184.215.14", 53))
    own = probe.getsockname()[0]
hosts = "node-0", "node-1", own, os.environ["MASTER_ADDR"], "fd00::101"  # MPI tries the last.
print("heard", *map(ask, hosts), end=".\\n")
while not os.path.exists(gate):
    time.sleep(0.05)
"""


def network_state(machine):
    return machine.output("ip -brief link; ip route; ip -6 route; nft list ruleset; ss -Hlun")


@pytest.fixture(scope="module")
def site(stack):
    """Two machines take the place of the usual nodes. Their agents have a proxy and an index."""
    env = {
        "PIP_PROXY": f"localhost:{PROXY_PORT}",
        "PIP_INDEX_URL": "http://mirror.test:9000/simple",
        "HF_ENDPOINT": f"http://127.0.1.1:{HUB_PORT}",  # As Debian resolves a machine's own name.
    }
    pool = {"name": "site", "provider": "manual", "gpu_type": "cpu", "gpus_per_node": 2}
    stack.admin.apply_pool(pool)
    with Site() as made:
        for name in "ab":
            stack.admin.cordon(name)
        for name in "left", "right":
            machine = made.add_machine(name, stack.port)
            for port in PORT, PROXY_PORT, HUB_PORT:
                machine.listen(port, swallow)
            machine.at_first = network_state(machine)
            stack.join(
                name,
                runtime="sandbox" if stack.kind == "sandbox" else "container",
                env=stack.agent_env | env,
                within=machine.enter,
                token=stack.admin.create_join_token(pool="site").token,
                expose=stack.exposed,
                address=machine.address,
            )
            assert '"lacks"' not in (log := stack.services[name].log_file.read_text()), log
        made.allow = lambda *places: stack.admin.apply_pool(pool | {"allowed_destinations": places})
        yield made
        for name in made.machines:
            stack.services.pop(name).stop()
            stack.admin.remove_node(name)
        for name in "ab":
            stack.admin.resume(name)


def probe(places):
    return ["python", "-c", f"{REACHED}print(reached({places}))"]


def reached(client, places, **spec):
    job, log = run(client, probe(places), **spec)
    assert job.state == "succeeded", log
    [found] = set(re.findall(r'\[(?:"|\]).*', log))  # Every node says the same.
    return json.loads(found)


def slirps(stack, site):
    agents = [stack.services[name].process.pid for name in site.machines]
    found = psutil.process_iter(["name", "ppid"])
    return [one for one in found if one.info["ppid"] in agents and "slirp4" in one.info["name"]]


def test_two_gangs_on_the_same_machines_each_reach_only_their_own_nodes(stack, site):
    gate, jobs = stack.exposed / "gangs", {}
    for word in "satu", "dua":
        client = stack.customer()
        command = ["python", "-c", GREET, word, str(gate)]
        jobs[word] = client, client.submit({"command": command, "nodes": 2})
    for word, (client, job) in jobs.items():
        first, second = f"{word}@node-0", f"{word}@node-1"
        assert sorted(await_log(client, job, r"heard (.*)\.", 2)) == [
            f"{first} {second} {first} {first} {second}",
            f"{first} {second} {second} {first} {second}",
        ]
        assert sorted(client.job(job.id).attempts[0].nodes) == ["left", "right"]
    for machine in site.machines.values():
        # Both listen on that port now. Only the tunnels' one socket shows on the machine.
        added = set(network_state(machine).splitlines()) - set(machine.at_first.splitlines())
        assert [line.split()[3] for line in added if "UNCONN" in line and ":53 " not in line] == [
            "0.0.0.0:4789"
        ]
        assert machine.output(f"ss -Hltn sport = :{PORT}").count("\n") == 1
    assert len(slirps(stack, site)) == 4
    gate.touch()
    assert [client.wait(job.id).state for client, job in jobs.values()] == ["succeeded"] * 2
    assert slirps(stack, site) == []
    for machine in site.machines.values():
        eventually(lambda machine=machine: network_state(machine) == machine.at_first)


@pytest.mark.runtime("sandbox")
@pytest.mark.parametrize("transport", ["pml ob1 --mca btl tcp,self", "pml cm --mca mtl ofi"])
def test_mpi_finds_its_way_with_no_network_settings(stack, site, transport):
    program("mpirun", "openmpi-bin")
    client, shell = stack.customer(), '"$(which python) $PWD/rsh.py"'
    command = f"mpirun --mca plm_rsh_agent {shell} --mca {transport} --mca mpi_yield_when_idle 1"
    command += " --mca mtl_ofi_provider_exclude shm -H node-0,node-1 $(which python) all_reduce.py"
    command = f'if [ "$NODE_RANK" = 0 ]; then {command}; else python rsh.py; fi'
    job, log = run(client, command, nodes=2, code=client.upload_code(ROOT / "tests/support/mpi").id)
    assert job.state == "succeeded", log
    assert sorted(re.findall(r"node-\d has \d+", log)) == ["node-0 has 42", "node-1 has 42"]


def test_a_job_reaches_the_internet_and_what_its_agent_is_set_up_with_and_nothing_else(stack, site):
    places = {name: (address, PORT) for name, address in (PUBLIC | BARRED).items()}
    places["mail"] = PUBLIC["public"], MAIL_PORT
    places["private_by_name"] = "database.test", PORT
    places["mapped"] = f"::ffff:{BARRED['private']}", PORT
    for name, machine in site.machines.items():
        places |= {name: (machine.address, PORT), f"{name}_v6": (machine.address_v6, PORT)}
    places |= {"loopback": ("127.0.0.1", PORT), "api": ("127.0.0.1", stack.port)}
    places |= {"index": ("mirror.test", OTHER_PORT), "proxy": ("localhost", PROXY_PORT)}
    places["hub"] = "127.0.1.1", HUB_PORT
    machine = site.machines["left"]
    assert all(machine.reaches(*place) for place in places.values() if ".test" not in place[0])
    # Where slirp4netns itself would lead to the machine's loopback.
    places |= {"gateway": ("198.18.0.2", PORT), "gateway_v6": ("fd00::2", PORT)}

    client, expected = stack.customer(), ["public", "public_v6", "index", "proxy", "hub"]
    for nodes in 1, 2:
        assert reached(client, places, nodes=nodes) == expected


@pytest.mark.runtime("sandbox")
def test_the_operator_opens_private_places_and_mail_but_no_range_opens_a_node(stack, site):
    client, left, right = stack.customer(), *site.machines.values()
    places = {name: (address, PORT) for name, address in BARRED.items()}
    places |= {"other_port": (BARRED["private_v6"], OTHER_PORT), "mail": (PUBLIC["public"], 25)}
    places |= {"left": (left.address, PORT), "right": (right.address, PORT)}
    site.allow(f"store.test:{PORT}", f"[fd12::/16]:{PORT}", "152.118.0.0/16", "169.254.0.0/16")
    stack.admin.set_network(client.org_id, mail_allowed=True)
    try:
        assert reached(client, places, nodes=2) == ["private", "private_v6", "neighbour", "mail"]
    finally:
        site.allow()


@pytest.mark.runtime("sandbox")
def test_packages_are_installed_under_the_same_rules(stack, site, tmp_path):
    places = {name: ((PUBLIC | BARRED)[name], PORT) for name in ("public", "private", "metadata")}
    source_package(tmp_path / "salam", f"{REACHED}raise SystemExit('reached ' + reached({places}))")
    client = stack.customer()
    spec = {"requirements": ["./salam"], "code": client.upload_code(tmp_path).id}
    job, _ = run(client, "true", env={"PIP_NO_INDEX": "1"}, **spec)
    assert 'reached ["public"]' in job.reason.message
    job, _ = run(client, "true", setup="python salam/backend.py", code=spec["code"])
    assert (job.reason.code, 'reached ["public"]' in job.reason.message) == ("setup_failed", True)


@pytest.mark.runtime("sandbox", "docker")
def test_outbound_goes_off_for_a_running_gang_also_under_a_new_agent(stack, site):
    client = stack.customer()
    places = {"public": (PUBLIC["public"], PORT), "index": ("mirror.test", OTHER_PORT)}
    places["peer"] = "node-0", PORT
    script = f"{REACHED}server = socket.create_server(('', {PORT}), backlog=4096)"
    script += KEEP_PROBING % places
    job = client.submit({"command": ["python", "-c", script], "nodes": 2})

    def await_both_reaching(*names):
        def both_reach():
            latest = dict(re.findall(r'(?m)^\[node (\d)\] (\[["\]].*)', log_of(client, job)))
            return latest == dict.fromkeys("01", json.dumps(names))

        await_job(client, job, both_reach, f"{names} from both nodes")

    await_both_reaching("public", "index", "peer")
    killed = slirps(stack, site)
    agent = stack.services["left"]
    agent.kill()
    agent.start()
    client.set_outbound(False)
    await_both_reaching("peer")
    for slirp in killed:  # One that an agent has adopted, and one of its own, are replaced.
        slirp.kill()
    await_job(client, job, lambda: len({*slirps(stack, site)} - {*killed}) == 2, "new slirps")
    client.set_outbound(True)
    await_both_reaching("public", "index", "peer")
    client.cancel(job.id)
    assert len(client.wait(job.id).attempts) == 1
    for machine in site.machines.values():
        eventually(lambda machine=machine: network_state(machine) == machine.at_first)


@pytest.mark.runtime("sandbox")
def test_a_new_agent_leaves_outbound_off_while_it_cannot_hear_the_server(stack, site):
    client, places = stack.customer(), {"public": (PUBLIC["public"], PORT)}
    job = client.submit({"command": ["python", "-c", REACHED + KEEP_PROBING % places]})
    await_log(client, job, "public")
    client.set_outbound(False)
    await_log(client, job, r"\[\]")
    [name], [slirp] = client.job(job.id).attempts[0].nodes, slirps(stack, site)
    agent, wall = stack.services[name], site.machines[name].namespace
    agent.kill()
    slirp.kill()
    wall.run("nft", "-f", "-", given=BLOCK % f"tcp dport {stack.port} reject")
    try:
        earlier = agent.log_file.read_text()
        agent.start()
        # Until then, a slirp4netns may be the one that it tries out as it starts.
        agent.until(lambda: "is away" in agent.log_file.read_text().removeprefix(earlier), name)
        eventually(lambda: slirps(stack, site))  # So the agent has had the network for a while.
    finally:
        wall.run("nft", "flush ruleset")
    client.cancel(job.id)
    assert client.wait(job.id).state == "cancelled"
    assert "public" not in log_of(client, job).partition("[]")[2]


@pytest.mark.runtime("sandbox")
def test_a_namespace_whose_rules_its_user_could_remove_is_refused(stack, site):
    argv = ["setpriv", "--reuid=61000", "unshare", "--user", "--net", "sh", "-c", "echo; cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as own:
        assert own.stdout.readline()
        with pytest.raises(NetworkError, match="does not belong to root"):
            Namespace(own.pid)


@pytest.mark.runtime("sandbox")
def test_a_gangs_node_runs_no_process_while_another_prepares(stack, site):
    client, late = stack.customer(), psutil.Process(stack.services["right"].process.pid)
    query = f"select attempt_id from seats where phase = {Phase.READY:d}"
    with closing(sqlite3.connect(stack.data_dir / "gardu.db")) as database:
        late.suspend()
        try:
            job = client.submit({"command": "true", "nodes": 2})
            [[attempt_id]] = eventually(lambda: database.execute(query).fetchall())
            commands = [one.info["cmdline"] or [] for one in psutil.process_iter(["cmdline"])]
        finally:
            late.resume()
    assert [argv for argv in commands if attempt_id in " ".join(argv)] == []
    assert client.wait(job.id).state == "succeeded"


@pytest.mark.runtime("sandbox")
def test_the_operator_sees_and_caps_what_a_job_sends(stack, site):
    client, gate = stack.customer(), stack.exposed / "send"
    send = f"head -c {{}} /dev/zero >/dev/tcp/{PUBLIC['public']}/{PORT}"
    queue = "tc qdisc show dev eth0"
    command = f"{send.format(3 * 10**6)}; until {queue} | grep tbf; do sleep 0.1; done; "
    command += f"{wait_for_file(gate)}; {send.format(3 * 10**6)}; sleep 600"
    job = client.submit({"command": command})

    def is_counted():
        return any(one.outbound_bytes > 3 * 10**6 for one in stack.admin.traffic())

    await_job(client, job, is_counted, "its traffic")
    assert stack.admin.cap_traffic(job.id, 80).max_mbit_per_s == 80
    await_log(client, job, "rate 80Mbit")
    stack.admin.set_network(client.org_id, max_gb_per_job=0.005)
    gate.touch()
    job = client.wait(job.id)
    assert (job.state, job.reason.code) == ("failed", "outbound_limit")
    assert 5 * 10**6 < job.attempts[0].outbound_bytes < 7 * 10**6
    with pytest.raises(ApiError, match="admin"):
        client.admin.traffic()


@pytest.mark.runtime("sandbox")
def test_a_firewall_between_the_machines_is_named_and_costs_nothing(stack, site):
    wall = site.machines["right"].namespace
    wall.run("nft", "-f", "-", given=BLOCK % "udp dport 4789 drop")
    try:
        job, _ = run(stack.customer(), "true", nodes=2)
    finally:
        wall.run("nft", "flush ruleset")
    assert (job.state, job.cost_idr) == ("failed", 0)
    assert "must let UDP port 4789 pass" in job.attempts[0].reason.message
