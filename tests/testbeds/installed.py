"""A platform that Compose, Helm or systemd runs, as its operator and customers see it."""

import json
import tempfile
from contextlib import contextmanager, suppress

import httpx

from tests.support import jobs
from tests.support.processes import eventually, gardu
from tests.support.stacks import CREDIT_IDR, PRICE_IDR, Stack

WAITER = "trap 'sleep 1; echo saved; exit' TERM; echo begun; sleep infinity & wait"
# For a platform whose parts restart under a running job, which a slow start must not cost it.
PATIENT = {"GARDU_NODE_DEAD_SECONDS": 600}


class Installed(Stack):
    def __init__(self, folder, url, run_admin):
        """`run_admin` runs `gardu admin` beside the database, and returns what it prints."""
        super().__init__(folder, {})
        self.url, self._run_admin = url, run_admin

    def start(self):
        eventually(self.answers, "the API")
        self.admin_key = json.loads(self._run_admin("bootstrap", "--json"))["api_key"]

    def answers(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/readyz").is_success

    def await_node(self, name):
        eventually(lambda: self.node_states().get(name) == "ready", f"the node {name}")

    def run_to_its_bill(self):
        """A new customer's job, with code and an output. Returns the customer and the job."""
        customer, project = self.customer(), self.folder / "project"
        project.mkdir()
        (project / "work.sh").write_text("sleep 1; echo trained | tee $GARDU_OUTPUT_DIR/model.txt")
        (project / "job.yaml").write_text("command: sh work.sh")
        done = gardu("run", "job.yaml", cwd=project, GARDU_URL=self.url, GARDU_API_KEY=customer.key)
        assert (done.returncode, "trained" in done.stdout) == (0, True), done.stderr
        [job] = customer.jobs()
        assert job.cost_idr == job.gpu_seconds * PRICE_IDR // 3600 > 0
        self.assert_kept(customer, job)
        return customer, job

    def assert_kept(self, customer, job):
        wallet = customer.wallet()
        assert (wallet.balance_idr, wallet.held_idr) == (CREDIT_IDR - job.cost_idr, 0)
        [model] = customer.download(job.id, tempfile.mkdtemp(dir=self.folder))
        assert model.read_text() == "trained\n"
        assert self.admin.check_books().differences == []

    @contextmanager
    def a_job_goes_on(self):
        """It runs before the block and after it, in one attempt, and is then stopped gently."""
        customer = self.customer()
        job = customer.submit({"command": WAITER})
        jobs.await_log(customer, job, "begun")
        yield
        eventually(self.answers, "the API")
        customer.cancel(job.id)
        job = customer.wait(job.id)
        assert (job.state, len(job.attempts)) == ("cancelled", 1)
        assert "saved" in jobs.log_of(customer, job)
