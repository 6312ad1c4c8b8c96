"""Slurm with two nodes, each with eight GPUs that are only device files."""

import os
import secrets
import stat

from tests.support.processes import program
from tests.testbeds.commands import SBIN

_PORTS = {"node1": 6821, "node2": 6822}
_GPUS = 8


def start(testbed):
    for name, package in ("munged", "munge"), ("sbatch", "slurm-client"):
        program(name, package, SBIN)
    for name in "slurmctld", "slurmd":
        program(name, name, SBIN)
    testbed.replace_file("/etc/hosts", f"127.0.0.1 localhost {' '.join(_PORTS)}\n")
    testbed.variables["SLURM_CONF"] = str(
        testbed.write("slurm/slurm.conf", _settings(testbed.folder))
    )
    testbed.write("slurm/gres.conf", "".join(_make_gpus(testbed.folder, node) for node in _PORTS))

    key = testbed.write("munge.key", secrets.token_hex(64))
    key.chmod(0o600)
    testbed.run("mkdir", "--mode=755", "/run/munge")
    testbed.start("munged", "munged", "--foreground", f"--key-file={key}", "--seed-file=/run/seed")
    testbed.until("munge", "--no-input")
    testbed.start("slurmctld", "slurmctld", "-D")
    # A client that comes too early sleeps for a second before it tries again.
    testbed.until("bash", "-c", "true </dev/tcp/127.0.0.1/6817")
    for node in _PORTS:
        testbed.start(node, "slurmd", "-D", "-N", node)
    testbed.until("sinfo", "--noheader", "--format=%t:%D", prints=f"idle:{len(_PORTS)}")


def _make_gpus(folder, node):
    for index in range(_GPUS):
        os.mknod(folder / f"slurm/{node}-gpu{index}", stat.S_IFCHR, os.stat(os.devnull).st_rdev)
    return f"NodeName={node} Name=gpu File={folder}/slurm/{node}-gpu[0-{_GPUS - 1}]\n"


def _settings(folder):
    nodes = "\n".join(
        f"NodeName={node} Port={port} CPUs=32 RealMemory=131072 Gres=gpu:{_GPUS}"
        for node, port in _PORTS.items()
    )
    return f"""
ClusterName=gardu
SlurmctldHost=localhost
StateSaveLocation={folder}/slurm/state
SlurmdSpoolDir={folder}/slurm/%n
SlurmdPidFile=/run/%n.pid
MailProg=/usr/bin/true
GresTypes=gpu
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
# Both nodes are this machine: it is smaller than they claim, and they would share its cgroups.
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
# Look at the queue as soon as it changes.
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
{nodes}
PartitionName=gpu Nodes=ALL Default=YES
"""
