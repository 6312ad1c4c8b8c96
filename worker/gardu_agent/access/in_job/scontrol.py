"""`scontrol show hostnames`, by which a Slurm script finds its first node."""

import os
import re
import sys


def expand(hostlist: str) -> list[str]:
    """`a[08-10],b` is a08, a09, a10 and b."""
    hosts = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", hostlist):
        found = re.fullmatch(r"([^\[]*)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", entry)
        if found is None:
            hosts.append(entry)
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
            for number in range(int(first), int(last or first) + 1):
                hosts += expand(f"{found[1]}{number:0{len(first)}}{found[3]}")
    return hosts


def main() -> None:
    _, *arguments = sys.argv[1:]
    if arguments[:2] not in (["show", "hostnames"], ["show", "hostname"]) or arguments[3:]:
        sys.exit("[gardu] scontrol: only 'scontrol show hostnames [LIST]' works here.")
    print(*expand("".join(arguments[2:]) or os.environ["SLURM_JOB_NODELIST"]), sep="\n")
