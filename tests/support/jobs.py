"""Running real jobs through a client."""

import re

from gardu.models import FINAL_STATES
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


def await_job(client, job, check, what):
    """Like `eventually`, but gives up when the job has ended. A failure shows the job's log."""

    def has_come():
        if result := check():
            return result
        if client.job(job.id).state not in FINAL_STATES:
            return None
        result = check()  # It may have come just before the end.
        assert result, f"the job ended before {what}"
        return result

    try:
        return eventually(has_come, what)
    except AssertionError as error:
        job = client.job(job.id)
        for event in client.events(job.id):
            error.add_note(f"{event.at:%X} {event.state}: {event.reason.message}")
        error.add_note(f"The job is {job.state} ({job.reason}):\n{log_of(client, job)[-4000:]}")
        raise


def await_log(client, job, pattern, count=1):
    def matches():
        found = re.findall(pattern, log_of(client, job))
        return found if len(found) >= count else None

    return await_job(client, job, matches, f"{pattern!r} in the log")
