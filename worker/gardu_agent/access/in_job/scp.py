"""The image's `scp`, which would call OpenSSH by its path, and so miss the job's `ssh`."""

import subprocess
import sys

from gardu_agent.access.in_job import caller
from gardu_agent.access.in_job.gang import Gang


def main() -> None:
    folder, *arguments = sys.argv[1:]
    real = caller.of_the_image("scp")
    if real is None:
        print("[gardu] scp: the image has none. Use: ssh HOST 'cat >FILE' <FILE", file=sys.stderr)
        sys.exit(127)
    gang = Gang.read(folder)
    hosts = [word.partition(":")[0].rpartition("@")[2] for word in arguments if ":" in word]
    if any(gang.rank_of(host) is not None for host in hosts):
        # Not by SFTP, which would start in the home folder. An scp that lacks -O never uses it.
        said = subprocess.run([real, "-O"], capture_output=True, env=caller.environment()).stderr
        protocol = [] if b"option -- " in said else ["-O"]
        arguments = ["-S", "ssh", *protocol, *arguments]
    caller.become(real, ["scp", *arguments])
