"""What the tests of faulty and lost nodes share."""

import math
import secrets
import time

from tests.support.processes import eventually

SECOND_TRY_ENDS = "echo pid $$; [ $GARDU_ATTEMPT = 2 ] || sleep 600"
SAVES_THEN_WAITS = """
if [ $GARDU_ATTEMPT = 2 ]; then echo resumed after $(cat $GARDU_CHECKPOINT_DIR/0); exit; fi
echo step 7 > $GARDU_CHECKPOINT_DIR/$NODE_RANK
echo '{"checkpoint": "c"}' >> $GARDU_PROGRESS_FILE
echo saved
sleep 600
"""


class Fleet:
    """One test's customer and nodes, on a stack that other tests use after it."""

    def __init__(self, stack):
        self.stack, self.client = stack, stack.customer()
        self.agents = {}
        stack.forks_agents = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self.client.jobs():
            if job.finished_at is None:
                self.client.cancel(job.id)
        for name in self.agents:
            self.stack.admin.drain(name)
        for agent in self.agents.values():
            agent.stop()
        self.stack.assert_sound()

    def join(self, **options):
        name = f"node-{secrets.token_hex(4)}"
        agent = self.agents[name] = self.stack.join(name, **options)
        agent.name = name
        return agent


def await_progress(client, job, **figures):
    eventually(lambda: (client.job(job.id).progress or {}).items() >= figures.items(), figures)
    return client.job(job.id)


def await_unsaved_work(client, job, submitted_at):
    """Return a second that is billed, and that no snapshot which the server knows of is past.

    A dead node is billed only up to its last heartbeat, so before that there may be no refund.
    """
    second = math.ceil(time.monotonic() - submitted_at)
    eventually(lambda: client.job(job.id).gpu_seconds > second * job.nodes, "unsaved work")
    return second
