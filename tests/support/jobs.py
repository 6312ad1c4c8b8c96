"""Running real jobs through a client."""

import re

from tests.support.processes import eventually


def log_of(client, job):
    return "".join(client.logs(job.id))


def run(client, command, **spec):
    """The finished job and its log."""
    job = client.submit({"command": command, **spec})
    log = "".join(client.logs(job.id, follow=True))
    return client.job(job.id), log


def wait_for_file(path):
    """A shell command that holds a job back until the test makes the file."""
    return f"until [ -e {path} ]; do sleep 0.05; done"


def await_log(client, job, pattern, count=1):
    def matches():
        found = re.findall(pattern, log_of(client, job))
        return found if len(found) >= count else None

    return eventually(matches, f"{pattern!r} in the log")
