"""Drives the real services with a fake clock through seeded disorder, checking invariants."""

import random
import re
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import combinations

import structlog
from sqlalchemy import event, text

from gardu.models import FINAL_STATES
from gardu.protocol.agent import Phase, Spare
from gardu_server.billing.metering import refunds
from gardu_server.core.errors import Refusal
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.fleet import node_admin
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs import service as jobs
from gardu_server.jobs.agents.watchdog import Watchdog
from gardu_server.jobs.reporting.metering import meter_due
from gardu_server.jobs.reservations import service as reservations
from gardu_server.jobs.scheduling import calendar
from gardu_server.jobs.scheduling.service import schedule
from gardu_worker.service import reconcile
from gardu_worker.tasks import TASKS
from tests.simulation.faulty_nodes import FaultyNode
from tests.support.invariants import assert_nothing_leaks, complaints
from tests.support.world import World

SETTINGS = {
    "hold_seconds": 20,
    "max_restarts": 3,
    "max_grace_seconds": 10,
    "refund_cap_seconds": 20,
    "refund_daily_cap_idr": 3000,
    "queue_timeout_seconds": 600,
    "start_timeout_seconds": 100,
}
# Each node's shared folder.
MOUNTS = {"shared": ["a"] * 4, "apart": [None] * 4, "mixed": ["a", "a", "a", None]}
# The last two share a machine, which serves one organisation at a time.
TRAITS = [
    {"spare": Spare(cpus=4, memory_mib=4096)},
    {},
    {"address": "10.0.0.2"},
    {"address": "10.0.0.2", "lacks": ["memory"]},
]
_ORGS_ON_THAT_MACHINE = text(
    "SELECT count(DISTINCT org_id) FROM seats JOIN attempts ON attempts.id = attempt_id "
    "WHERE node_name IN ('n2', 'n3') AND phase < 4"
)


class Crash(BaseException):
    """The process died here. Not an Exception, so that no service can catch it."""


class Simulation:
    def __init__(self, seed, mounts="mixed", gpu_counts=(1, 2, 4), **database):
        self.gpu_counts = gpu_counts
        self.seed, self.chance = seed, random.Random(seed)
        self.world = world = World(nodes=0, **database, **SETTINGS)
        world.nodes = [
            FaultyNode(world, f"n{n}", 4, self.chance, id_, **TRAITS[n])
            for n, id_ in enumerate(MOUNTS[mounts])
        ]
        self.customers = [world.customer(credit_idr) for credit_idr in (8000, 40_000, 10**6)]
        self.customers[2].set_quota(
            max_gpus=6, max_queued_jobs=4, max_gpu_hours_per_month=2, max_cpus=24
        )
        world.price_cpus(cpu_idr=9000, gib_idr=700)
        self.jobs, self.live, self.reservations = [], [], []
        self.seen = Counter()
        self._steps_to_crash = None
        event.listen(world.platform.engines.writer, "before_cursor_execute", self._maybe_crash)
        world.platform.send_task = self._send_task

    def run(self, events):
        event.listen(Tx, "before_commit", self._maybe_crash)
        try:
            with structlog.testing.capture_logs() as logged:
                for number in range(events):
                    self._one_event()
                    assert not complaints(logged), logged
                    logged.clear()
                    if number % 200 == 0:
                        self._check()
                self._calm_down()
                assert not complaints(logged), logged
            self._check_the_end()
        except BaseException as error:
            error.add_note(f"The simulation's seed was {self.seed}.")
            raise
        finally:
            event.remove(Tx, "before_commit", self._maybe_crash)
            self.world.close()
        return self.seen

    def _maybe_crash(self, *_):
        if self._steps_to_crash is not None:
            self._steps_to_crash -= 1
            if self._steps_to_crash < 0:
                self._steps_to_crash = None
                raise Crash

    def _send_task(self, *task):
        self._maybe_crash()  # After the commit, and before the message.
        self.world.sent_tasks += [task] * self.chance.choice([0, 1, 1, 1, 1, 2])

    def _one_event(self):
        chance, world, platform = self.chance, self.world, self.world.platform
        node, customer = chance.choice(world.nodes), chance.choice(self.customers)
        weights = {
            "time": (8, self._pass_time),
            "submit": (3, partial(self._submit, customer)),
            "cancel": (0.8, self._cancel),
            "reserve": (0.15, partial(self._reserve, customer)),
            "credit": (0.3, partial(customer.credit, chance.randint(1, 9000))),
            "schedule": (7, partial(schedule, platform)),
            "task": (7, self._run_task),
            "reconcile": (2, partial(reconcile, platform)),
            "meter": (5, partial(meter_due, platform)),
            "watchdog": (6, world.watchdog.look),
            "hear": (20, node.hear),
            "work": (10, node.work),
            "speak": (20, partial(self._speak, node)),
            "disconnect": (0.7, node.drop_connection),
            "reboot": (0.1, node.reboot),
            "partition": (0.12, lambda: setattr(node, "is_silent", True)),
            "operator": (0.4, partial(self._operate, node)),
            "outage": (0.05, self._restart_server),
        }
        [name] = chance.choices(list(weights), [weight for weight, _ in weights.values()])
        if node.is_silent and name in ("hear", "speak"):
            node.is_silent = chance.random() > 0.02
            return
        self._steps_to_crash = chance.randrange(30) if chance.random() < 0.1 else None
        try:
            with suppress(Refusal):
                weights[name][1]()
        except Crash:
            self.seen[f"crash in {name}"] += 1
            if name in ("hear", "speak"):
                node.drop_connection()
        finally:
            self._steps_to_crash = None
        if name == "schedule":
            assert world.read(lambda tx: tx.scalar(_ORGS_ON_THAT_MACHINE)) <= 1

    def _pass_time(self):
        self.world.now += timedelta(seconds=self.chance.choice([0.01, 0.2, 0.5, 1, 2]))

    def _speak(self, node):
        node.speak()
        if self.chance.random() < 0.85:
            node.deliver()

    def _submit(self, customer):
        pick = self.chance.choice
        if len(self.live) > 10:
            self.live = [job for job in self.live if job[0].job(job[1]).state not in FINAL_STATES]
            return
        own = [job_id for owner, job_id in self.live if owner is customer]
        booked = [found.id for owner, found in self.reservations[-2:] if owner is customer]
        spec = {
            "tier": pick(["on_demand", "on_demand", "spot"]),
            "priority": pick([0, 0, 1]),
            "after": pick([[], [], [], own[-1:]]),
            "reservation": pick([None] * 8 + booked),
            "command": pick(["polite", "stubborn"]),
            "nodes": pick([1, 1, 2, 3]),
            "gpus_per_node": pick(self.gpu_counts),
            "cpus": pick([None, None, None, 2, 20]),
            "memory": pick([None, None, None, "1GB", "40GB"]),
            "retries": pick([0, 1]),
            "grace_period": pick([0, 3, 10]),
            "hang_timeout": pick([3, 600]),
            "max_runtime": pick([None, None, 6]),
            "max_cost_idr": pick([None, None, 1000]),
        }
        if spec["gpus_per_node"] == 0:
            del spec["tier"], spec["reservation"]
        job_id = customer.submit(**spec)
        self.jobs.append((customer, job_id))
        self.live.append((customer, job_id))

    def _reserve(self, customer):
        pick = self.chance.choice
        if self.reservations and self.chance.random() < 0.2:
            self.world.write(reservations.cancel, SYSTEM, self.reservations[-1][1].id, None)
            return
        found = customer.reserve(
            gpus_per_node=pick([None, 2]),
            duration=pick([10, 40]),
            starts_at=pick([None, self.world.now + timedelta(seconds=20)]),
        )
        self.reservations.append((customer, found))

    def _cancel(self):
        if self.live:
            customer, job_id = self.chance.choice(self.live)
            self.seen[f"cancel while {customer.job(job_id).state}"] += 1
            customer.cancel(job_id)

    def _run_task(self):
        if waiting := self.world.sent_tasks:
            task, subject_id = waiting.pop(self.chance.randrange(len(waiting)))
            TASKS[task](self.world.platform, subject_id)

    def _operate(self, node):
        world, roll = self.world, self.chance.random()
        if roll < 0.6:
            for other in world.nodes:
                change = node_admin.drain if other is node and roll < 0.2 else node_admin.resume
                world.write(change, SYSTEM, other.name)
        elif roll < 0.8 and self.live:
            world.write(jobs.preempt, SYSTEM, self.chance.choice(self.live)[1])
        else:
            for refund in world.read(refunds.list_all, SYSTEM, "pending", PageRequest(1)).items:
                world.write(refunds.decide, SYSTEM, refund.id, roll < 0.9, "")

    def _restart_server(self):
        world = self.world
        world.now += timedelta(seconds=self.chance.choice([1, 30, 200]))
        world.watchdog, world.sent_tasks = Watchdog(world.platform), []
        for node in world.nodes:
            node.in_flight = []
            node.drop_connection()

    def _check(self):
        self.world.assert_sound()
        with self.world.platform.read() as tx:
            claimed = tx.scalar(text("SELECT count(*) FROM claims"))
            open_meters = "SELECT coalesce(sum(gpus), 0) FROM meters WHERE closed_at IS NULL"
            assert claimed == tx.scalar(text(open_meters))
            for first, second in combinations(calendar.live(tx), 2):
                if first.starts_at < second.ends_at and second.starts_at < first.ends_at:
                    for node_id, devices in first.devices_by_node.items():
                        assert {*devices}.isdisjoint(second.devices_by_node.get(node_id, ()))
            limited = text(f"{open_meters} AND org_id = :org_id")
            assert tx.scalar(limited, {"org_id": self.customers[2].org_id}) <= 6
            limited = text(limited.text.replace("sum(gpus)", "sum(millicpus)"))
            assert tx.scalar(limited, {"org_id": self.customers[2].org_id}) <= 24_000

    def _calm_down(self):
        """The faults stop and the programs finish. The platform alone must end every job."""
        world = self.world
        for node in world.nodes:
            world.write(node_admin.resume, SYSTEM, node.name)
            node.is_silent = False
        unfinished = text("SELECT count(*) FROM jobs WHERE finished_at IS NULL")
        for _ in range(1000):
            if not world.read(lambda tx: tx.scalar(unfinished)):
                return
            world.now += timedelta(seconds=3)
            for node in world.nodes:
                node.hear()
                for process in node.processes.values():
                    node.exit(process.assignment.job_id)
                    if process.report.phase == Phase.EXITED:
                        process.report.phase = Phase.DONE
                node.speak()
                node.deliver(faults=False)
            for repair in (reconcile, meter_due, schedule):
                repair(world.platform)
            world.watchdog.look()
            world.deliver_tasks()
        raise AssertionError("a job never ended")

    def _check_the_end(self):
        self._check()
        self.world.read(assert_nothing_leaks)
        by_name = {node.name: node for node in self.world.nodes}
        for customer, job_id in self.jobs:
            job, log = customer.job(job_id), customer.log(job_id)
            assert job.cost_idr - job.refunded_idr <= (job.max_cost_idr or job.cost_idr), job
            self.seen.update([job.state, *(a.reason.code for a in job.attempts if a.reason)])
            size = "one node" if job.nodes == 1 else "gang"
            self.seen[f"{size} restarted"] += len(job.attempts) > 1
            self.seen["delivering"] += ("stopping", "delivering") in customer.events(job_id)
            self.seen["refunded"] += job.refunded_idr > 0
            self.seen["ran with no GPU"] += not job.gpus_per_node and job.cost_idr > 0
            for attempt in job.attempts:
                self.seen["gave way"] += bool(
                    attempt.reason and "with GPUs" in attempt.reason.message
                )
                assert (
                    attempt.cost_idr == attempt.billed_seconds * attempt.price_idr_per_hour // 3600
                )
                # However fast a node's clock, nothing is billed for longer than the job existed.
                if attempt.ended_at:
                    assert attempt.ended_at - attempt.started_at <= job.finished_at - job.created_at
                for name in attempt.nodes:
                    stored = re.findall(f"{attempt.id} {name} .*\n", log)
                    printed = by_name[name].lines.get(attempt.id, [])
                    assert stored == (printed[: len(stored)] if attempt.reason else printed), job
