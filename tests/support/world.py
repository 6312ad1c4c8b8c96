"""The real services on a real database, with a fake clock and scripted nodes."""

from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property

import httpx

from gardu import Client, JobSpec
from gardu.curves import Curve
from gardu.protocol.agent import (
    Allocatable,
    AttemptReport,
    Condition,
    Failure,
    Hello,
    Join,
    LogPiece,
    Metrics,
    Milestones,
    MissingProtection,
    Phase,
    Report,
    Round,
    Spare,
)
from gardu_server.app.accounting import keep_accounts
from gardu_server.app.api import create_app
from gardu_server.app.server import http_server, listen
from gardu_server.billing import account_status, cpu_prices, credits, ledger, prices, quotas
from gardu_server.core.errors import Unauthenticated
from gardu_server.core.ids import new_secret
from gardu_server.core.paging import PageRequest
from gardu_server.core.settings import Settings
from gardu_server.finance.invoicing.sales import TransferIn
from gardu_server.finance.payments import top_ups
from gardu_server.fleet import joining
from gardu_server.fleet.nodes import Location
from gardu_server.identity import accounts, keys
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import logs
from gardu_server.jobs import service as jobs
from gardu_server.jobs.agents.connection import AgentConnection
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.jobs.reporting.metering import meter_due
from gardu_server.jobs.reservations import service as reservations
from gardu_server.jobs.scheduling.service import schedule
from gardu_server.jobs.volumes import record_round
from gardu_server.ops import reconciliation
from gardu_server.ops.journal_store import JournalingPlatform
from gardu_worker.tasks import TASKS
from tests.support.processes import NO_CERTIFICATES

PRICE_IDR = 74_000
START = datetime(2027, 1, 15, 3, 0, 0, 250_000, tzinfo=UTC)


class World:
    def __init__(
        self, nodes=2, gpus=8, start=START, price_idr=PRICE_IDR, has_shared_dir=True, **settings
    ):
        self.now = start
        self.platform = JournalingPlatform(Settings(**settings), lambda: self.now)
        self.sent_tasks = []
        self.platform.send_task = lambda *task: self.sent_tasks.append(task)
        self.watchdog = Watchdog(self.platform)
        self._exits = ExitStack()
        self._exits.callback(self.platform.close)
        if price_idr:
            self.write(prices.set_price, SYSTEM, "cpu", price_idr)
        self.nodes = [
            Node(self, f"n{number}", gpus, has_shared_dir=has_shared_dir) for number in range(nodes)
        ]

    def close(self):
        self._exits.close()

    def price_cpus(self, cpu_idr=3600, gib_idr=360):
        price = cpu_prices.CpuPriceIn(
            price_idr_per_cpu_hour=cpu_idr, price_idr_per_gib_hour=gib_idr
        )
        self.write(cpu_prices.set_price, SYSTEM, price)

    def write(self, service, *arguments, **options):
        with self.platform.write() as tx:
            return service(tx, *arguments, **options)

    def read(self, service, *arguments, **options):
        with self.platform.read() as tx:
            return service(tx, *arguments, **options)

    def keep(self, resource):
        return self._exits.enter_context(resource)

    def customer(self, credit_idr=10_000_000, name="Customer"):
        return Customer(self, credit_idr, name)

    @cached_property
    def url(self):
        """The API without its watchdog and mail loop, which would race with the test's steps."""
        listener = self._exits.enter_context(listen("127.0.0.1", 0))
        self._exits.enter_context(http_server(create_app(self.platform, lambda: True), listener))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def http(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, verify=NO_CERTIFICATES
        )
        return self._exits.enter_context(client)

    @cached_property
    def admin_key(self):
        return self.write(keys.bootstrap).api_key

    @cached_property
    def admin(self):
        return self.http(self.admin_key)

    @cached_property
    def finance(self):
        return self.keep(Client(self.url, self.admin_key)).admin.finance

    def go_to(self, moment):
        """In one step, and then do the periodic accounting."""
        seconds = (moment - self.now).total_seconds()
        self.run_for(seconds, seconds)
        keep_accounts(self.platform)

    def deliver_tasks(self):
        while self.sent_tasks:
            task, subject_id = self.sent_tasks.pop(0)
            TASKS[task](self.platform, subject_id)

    def settle(self):
        """Let everything happen that needs no time to pass."""
        while True:
            meter_due(self.platform)
            schedule(self.platform)
            self.deliver_tasks()
            if not [node for node in self.nodes if node.sync(repeats=False)]:
                return

    def run_for(self, seconds, step_seconds=1):
        end = self.now + timedelta(seconds=seconds)
        while self.now < end:
            self.now = min(end, self.now + timedelta(seconds=step_seconds))
            for node in self.nodes:
                node.sync()
            self.watchdog.look()
            self.settle()

    def finish(self, job, exit_code=0):
        for node in self.nodes:
            node.exit(job, exit_code)
        self.settle()

    def assert_sound(self):
        assert self.read(reconciliation.check, SYSTEM).differences == []


class Customer:
    def __init__(self, world, credit_idr, name):
        self.world = world
        org = world.write(accounts.create_org, SYSTEM, name)
        self.org_id, self.key = org.id, org.api_key
        self.caller = world.read(keys.authenticate, self.key)
        if credit_idr:
            self.credit(credit_idr)

    @cached_property
    def http(self):
        return self.world.http(self.key)

    @cached_property
    def client(self):
        return self.world.keep(Client(self.world.url, self.key))

    @property
    def volumes(self):
        return self.client.volumes

    @property
    def billing(self):
        return self.client.billing

    def put(self, volume, path, content):
        route = f"/v1/volumes/{volume}/content"
        return self.http.put(route, params={"path": path}, content=content)

    def contents(self, volume, **params):
        route = f"/v1/volumes/{volume}/content"
        return {
            file.path: self.http.get(route, params={"path": file.path, **params}).content
            for file in self.volumes.files(volume, **params)
        }

    def credit(self, amount_idr):
        return self.world.write(credits.grant, SYSTEM, self.org_id, amount_idr, "")

    def top_up(self, amount_idr, **transfer):
        """By a bank transfer, which an admin confirms."""
        made = self.world.write(top_ups.create, "test", self.org_id, amount_idr, "bank_transfer")
        return self.world.write(top_ups.confirm, SYSTEM, made.id, TransferIn(**transfer))

    def set_terms(self, **terms):
        self.world.write(
            account_status.set_terms, SYSTEM, self.org_id, account_status.TermsIn(**terms)
        )

    def set_quota(self, **limits):
        self.world.write(quotas.set_limits, SYSTEM, self.org_id, quotas.Limits(**limits))

    def submit(self, **spec):
        return self.world.write(jobs.submit, self.caller, JobSpec(**{"command": "x"} | spec)).id

    def start(self, **spec):
        job_id = self.submit(**spec)
        self.world.settle()
        return job_id

    def offer(self, **terms):
        terms = reservations.OfferIn(**{"price_idr": 1000, "duration": 100} | terms)
        return self.world.write(reservations.offer, SYSTEM, self.org_id, terms).id

    def book(self, offer_id):
        return self.world.write(reservations.book, self.caller, offer_id)

    def reserve(self, **terms):
        return self.book(self.offer(**terms))

    def reason(self, job_id):
        reason = self.job(job_id).reason
        return reason and reason.code

    def job(self, job_id):
        return self.world.read(jobs.get, self.caller, job_id)

    def cancel(self, job_id):
        return self.world.write(jobs.cancel, self.caller, job_id)

    def events(self, job_id):
        found = self.world.read(jobs.list_events, self.caller, job_id, PageRequest(200)).items
        return [(event.state, event.reason.code) for event in found]

    def log(self, job_id):
        return self.world.read(logs.read, job_id, 0).decode()

    def wallet(self):
        return self.world.read(account_status.wallet_view, self.org_id)

    def entries(self):
        return self.world.read(ledger.list_entries, self.caller, PageRequest(10_000)).items


class Process:
    """A scripted node's idea of one attempt. It obeys SIGTERM only if its command is `polite`."""

    def __init__(self, assignment):
        self.assignment = assignment
        self.report = AttemptReport(
            attempt_id=assignment.attempt_id,
            phase=Phase.READY,
            master_port=20000,
            ssh_port=20001 + assignment.node_rank,
            milestones=Milestones(),
        )
        self.started_at = self.kill_at = None

    def follow(self, assignment, now, clock_rate):
        self.assignment, report = assignment, self.report
        if (grace := assignment.stop_grace_seconds) is not None:
            waits = self.started_at and assignment.command != "polite"
            deadline = now + timedelta(seconds=grace if waits else 0)
            self.kill_at = min(self.kill_at or deadline, deadline)
        elif assignment.may_start and report.phase == Phase.READY:
            self.started_at, report.phase = now, Phase.RUNNING
        if report.phase == Phase.RUNNING:
            ran = min(now, self.kill_at or now) - self.started_at
            report.elapsed_ms = max(0, ran * clock_rate // timedelta(milliseconds=1))
        if self.kill_at and now >= self.kill_at and report.phase < Phase.DONE:
            report.phase = Phase.DONE


class Node:
    def __init__(
        self, world, name, gpus, gpu_type="cpu", region=None, wiring=None, token=None, **location
    ):
        self.world, self.name = world, name
        self.hello = Hello(gpu_type=gpu_type, gpus=gpus, address="127.0.0.1", wiring=wiring)
        self.hello.runtime = location.pop("runtime", "sandbox")
        self.hello.has_shared_dir = location.pop("has_shared_dir", True)
        self.hello.mount_id = location.pop("mount_id", None)
        self.hello.host = location.pop("host", None)
        self.hello.address = location.pop("address", self.hello.address)
        self.hello.allocatable = location.pop(
            "allocatable", Allocatable(cpus=8 * gpus, memory_mib=16 * 1024 * gpus)
        )
        self.hello.spare = location.pop("spare", Spare())
        self.lack(location.pop("lacks", []))
        self.condition = Condition()
        self.credential = new_secret("node")
        token = (
            token or world.write(joining.create_token, SYSTEM, region, Location(**location)).token
        )
        world.write(joining.join, Join(token=token, name=name, credential=self.credential))
        self.id = world.read(joining.authenticate, self.credential)
        self.processes = {}
        self.clock_rate = 1
        self._last_sent = None
        self.is_silent = False
        self.connect()

    def lack(self, protections):
        """From its next connection on. None is an agent that knows of no protections."""
        self.hello.missing_protections = protections and [
            MissingProtection(protection=name, reason="it is not root", fix="run it as root")
            for name in protections
        ]

    def connect(self):
        self.is_silent = False
        self.link = AgentConnection(self.world.platform, self.world.watchdog, self.id, self.hello)

    def listen(self):
        while (desired := self.link.desired()) is None:
            self.is_silent = self.is_revoked()
            if self.is_silent:
                return
            self.connect()
        self.processes = {
            found.attempt_id: self.processes.get(found.attempt_id) or Process(found)
            for found in desired.assignments
        }
        for found in desired.assignments:
            self.processes[found.attempt_id].follow(found, self.world.now, self.clock_rate)

    def sync(self, repeats=True):
        """Learn the desired state and report. Return whether any phase was news to the server."""
        if not self.is_silent:
            self.listen()
        if self.is_silent:
            return False
        running = self.processes.values()
        report = Report(attempts=[process.report for process in running], condition=self.condition)
        is_news = any(process.report.phase != process.assignment.phase for process in running)
        sent = self.link, self.world.now, report.model_dump_json()
        if repeats or is_news or sent != self._last_sent:
            self.link.receive(report)
            self._last_sent = sent
        return is_news

    def is_revoked(self):
        with suppress(Unauthenticated):
            return not self.world.read(joining.authenticate, self.credential)
        return True

    def process_of(self, job_id):
        return next((p for p in self.processes.values() if p.assignment.job_id == job_id), None)

    def exit(self, job_id, exit_code=0):
        if (process := self.process_of(job_id)) and process.report.phase == Phase.RUNNING:
            process.follow(process.assignment, self.world.now, self.clock_rate)
            process.report.phase, process.report.succeeded = Phase.DONE, exit_code == 0
            if exit_code:
                process.report.failure = Failure(
                    code="job_failed", message="it failed.", exit_code=exit_code
                )

    def checkpoint(self, job_id, age_seconds=0, stall_seconds=0):
        report = self.process_of(job_id).report
        report.milestones.snapshot_ms = report.elapsed_ms - int(age_seconds * 1000)
        report.milestones.stalled_ms += int(stall_seconds * 1000)
        self.sync()

    def save(self, job_id, **timing):
        """A checkpoint that counts: where there is no shared mount, the whole gang uploads it."""
        self.checkpoint(job_id, **timing)
        process = self.process_of(job_id)
        job = process.assignment
        if job.stores_checkpoints:
            snapshot_ms = process.report.milestones.snapshot_ms
            round_ = Round(number=job.begun_round + 1, is_saved=True, snapshot_ms=snapshot_ms)
            gang = [node for node in self.world.nodes if node.process_of(job_id)]
            for node in sorted(gang, key=lambda n: n.process_of(job_id).assignment.node_rank):
                self.world.write(record_round, node.id, job.attempt_id, round_)

    def step(self, job_id):
        report = self.process_of(job_id).report
        seen = report.milestones
        seen.first_step_ms, seen.last_step_ms = (
            seen.first_step_ms or report.elapsed_ms,
            report.elapsed_ms,
        )
        self.sync()

    def measure(self, job_id, values_by_name):
        """Each metric's values are by step."""
        curves = {name: Curve() for name in values_by_name}
        for name, values in values_by_name.items():
            for step, value in values.items():
                curves[name].add(step, float(value))
        attempt_id = self.process_of(job_id).report.attempt_id
        self.link.receive(Metrics(attempt_id=attempt_id, curves=curves))

    def fail(self, job_id, **failure):
        self.exit(job_id, 1)
        self.process_of(job_id).report.failure = Failure(**{"message": "it failed."} | failure)
        self.sync()

    def print(self, job_id, text):
        report = self.process_of(job_id).report
        start, report.log_bytes = report.log_bytes, report.log_bytes + len(text.encode())
        piece = LogPiece(attempt_id=report.attempt_id, start=start, end=report.log_bytes, text=text)
        self.link.receive(piece)
        return piece
