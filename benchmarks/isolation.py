"""What a job's private network and limits cost, and whether anything of them is left. Needs root.

Two "machines" are network namespaces on one bridge. Each runs two sandbox agents: one with every
protection, and one that finds no nft, cgroups or loop devices, and so uses the host's network.
Jobs go to the two kinds in turn.

- Start: from just before POST /v1/jobs to the job's first instruction, on its later node.
- All-reduce: gloo, 64 MB of float32 between one process on each machine. The link is first as fast
  as the processors can make it, and then held to 1 Gbit/s. Its MTU is 1500.
- Leftovers: interfaces, rules, sockets, cgroups, mounts, loop devices and processes, before and
  after 1,000 jobs, of which every tenth has two nodes.
"""

import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.start_latency import start_ms
from tests.support.jobs import run
from tests.support.processes import eventually
from tests.support.site import Site
from tests.support.stacks import Embedded

KINDS = "private", "host"
SLOTS, STARTS, ALL_REDUCE_JOBS, JOBS = 4, 15, 3, 1000
TARGET_FRACTION, TARGET_MS = 0.9, 150
ALL_REDUCE = """
import statistics, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
tensor, rates = torch.zeros(16 * 10**6), []
for _ in range(12):
    began = time.perf_counter()
    dist.all_reduce(tensor)
    rates.append(64 / (time.perf_counter() - began))
print("rate", statistics.median(rates[2:]))
dist.destroy_process_group()
"""


def join_agents(stack, site):
    hidden = f"{shutil.which('nft')} /dev/loop-control"
    strip = f'for file in {hidden}; do mount --bind /dev/null "$file"; done; '
    strip += 'mount -t tmpfs -o ro none /sys/fs/cgroup; exec "$@"'
    for name in "left", "right":
        machine = site.add_machine(name, stack.port)
        # With an address of its own, or the scheduler would take the two for one machine.
        second_address = f"{machine.address}0"
        machine.ip(f"address add {second_address}/24 dev lan")
        stripped = [*machine.enter, "unshare", "--mount", "sh", "-ec", strip, "sh"]
        ways = {"private": (machine.enter, machine.address), "host": (stripped, second_address)}
        for kind, (within, address) in ways.items():
            token = stack.admin.create_join_token(region=kind).token
            options = {"within": within, "token": token, "address": address}
            stack.join(f"{name}-{kind}", SLOTS, runtime="sandbox", **options)


def compare_starts(client):
    for nodes in 1, 2:
        times = {kind: [] for kind in KINDS}
        for _ in range(STARTS + 1):
            for kind in KINDS:
                times[kind].append(start_ms(client, nodes, region=kind))
        private, host = (statistics.median(times[kind][1:]) for kind in KINDS)
        verdict = "met" if private - host <= TARGET_MS else "MISSED"
        print(f"Start on {nodes} node(s): {private:.0f} ms against {host:.0f} ms ({verdict})")


def compare_all_reduce(client, link):
    rates = {kind: [] for kind in KINDS}
    spec = {"nodes": 2, "gpus_per_node": SLOTS, "env": {"WORLD_SIZE": "2", "RANK": "$NODE_RANK"}}
    for _ in range(ALL_REDUCE_JOBS):
        for kind in KINDS:
            job, log = run(client, ["python", "-c", ALL_REDUCE], region=kind, **spec)
            assert job.state == "succeeded", log
            assert (job.attempts[0].outbound_bytes is not None) == (kind == "private")
            rates[kind].append(float(re.search(r"rate (\S+)", log)[1]))
    private, host = (statistics.median(rates[kind]) for kind in KINDS)
    verdict = "met" if private / host >= TARGET_FRACTION else "MISSED"
    figures = f"{private:.0f} MB/s against {host:.0f}, {private / host:.0%}"
    print(f"All-reduce, {link}: {figures} ({verdict})")


def count_things(stack, site):
    def lines(command):
        return sum(machine.output(command).count("\n") for machine in site.machines.values())

    processes = [p for service in stack.services.values() for p in service.descendants()]
    return {
        "interfaces": lines("ip -brief link"),
        "rules": lines("nft list ruleset"),
        "tunnel sockets": lines("ss -Hlun sport = :4789"),
        "cgroups": len(list(Path("/sys/fs/cgroup").rglob("cgroup.procs"))),
        "mounts": len(psutil.disk_partitions(all=True)),
        "loop devices": len(list(Path("/sys/block").glob("loop*/loop"))),
        "processes": sum("serve_forks" not in " ".join(p.cmdline()) for p in processes),
    }


def count_leftovers(stack, site, client, jobs):
    eventually(lambda: not list(stack.folder.glob("*/attempts/*")))
    time.sleep(1)  # The kernel takes a namespace down in the background.
    before, began = count_things(stack, site), time.monotonic()
    specs = ({"nodes": 1 if number % 10 else 2} for number in range(jobs))
    submitted = [client.submit({"command": "true", "region": "private", **spec}) for spec in specs]
    states = [client.wait(job.id).state for job in submitted]
    print(
        f"{states.count('succeeded')} of {jobs} jobs succeeded in {time.monotonic() - began:.0f} s"
    )
    eventually(lambda: not list(stack.folder.glob("*/attempts/*")))
    time.sleep(1)
    after = count_things(stack, site)
    print("Left:", ", ".join(f"{after[name] - before[name]} {name}" for name in before))


def main(jobs=JOBS):
    with (
        tempfile.TemporaryDirectory() as folder,
        Site() as site,
        Embedded(Path(folder), nodes=0) as stack,
    ):
        join_agents(stack, site)
        client = stack.customer(credit_idr=10**9)
        compare_starts(client)
        compare_all_reduce(client, "unlimited link")
        for machine in site.machines.values():
            machine.output("tc qdisc add dev lan root tbf rate 1gbit burst 1mb latency 20ms")
        compare_all_reduce(client, "1 Gbit/s link")
        count_leftovers(stack, site, client, jobs)
        stack.assert_sound()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
