"""Scripted nodes on a bad network, with bad clocks."""

from gardu.protocol.agent import Failure, LogPiece, Phase, Report
from gardu_server.jobs.logs import LogGap
from tests.support.world import Node, Process


class FaultyNode(Node):
    """Hearing, speaking and delivery are separate steps, so anything can happen between them."""

    def __init__(self, world, name, gpus, chance, mount_id, **traits):
        traits |= {"has_shared_dir": bool(mount_id), "mount_id": mount_id}
        super().__init__(world, name, gpus, **traits)
        self.chance = chance
        self.clock_rate = chance.choice([0.9, 1, 1, 1.1, 3])
        self.in_flight = []
        self.lines = {}  # What each attempt has printed.
        self._sent_bytes = {}
        self._desired = None

    def drop_connection(self):
        """What was in flight is lost, or turns up later on the old connection."""
        self.link = self._desired = None
        self.in_flight = [message for message in self.in_flight if self.chance.random() < 0.2]

    def hear(self):
        if self.link is None:
            self.connect()
            self._sent_bytes = {}
        desired, self._desired = self._desired, None
        desired = desired or self.link.desired()
        if desired is None:
            self.drop_connection()
        elif self.chance.random() < 0.15:
            self._desired = desired  # It arrives late, and stale.
        else:
            self._follow(desired.assignments)

    def _follow(self, assignments):
        known, self.processes = self.processes, {}
        for assignment in assignments:
            attempt_id = assignment.attempt_id
            process = self.processes[attempt_id] = known.get(attempt_id) or Process(assignment)
            self._sent_bytes.setdefault(attempt_id, assignment.log_received_bytes)
            if attempt_id not in known and assignment.phase >= Phase.RUNNING:
                report = process.report
                report.phase, report.end_unknown = Phase.DONE, True
                report.failure = Failure(code="node_lost", message="gone", platform_fault=True)
            process.follow(assignment, self.world.now, self.clock_rate)
        live = [p.assignment for p in self.processes.values() if p.report.phase < Phase.EXITED]
        busy = [device for job in live for device in job.devices]
        assert len(busy) == len(set(busy)), f"{self.name} was given a GPU twice"
        for field, whole in self.hello.allocatable:
            each = whole / self.hello.gpus
            used = sum(
                getattr(job, field) or each * len(job.devices) for job in live if job.devices
            )
            assert used <= whole, f"{self.name} was given more {field} than it has"
            lent = sum(getattr(job, field) for job in live if not job.devices)
            assert lent <= whole + getattr(self.hello.spare, field), f"{self.name} lent too much"
        if self.hello.missing_protections:
            here = [p.assignment for p in self.processes.values() if p.report.phase < Phase.DONE]
            assert len({job.org_id for job in here}) <= 1, f"{self.name} has two organisations"

    def work(self):
        """Some process does something."""
        for process in self.processes.values():
            if process.report.phase == Phase.EXITED and self.chance.random() < 0.1:
                process.report.phase = Phase.DONE
        running = [p for p in self.processes.values() if p.report.phase == Phase.RUNNING]
        if not running:
            return
        process, roll = self.chance.choice(running), self.chance.random()
        process.follow(process.assignment, self.world.now, self.clock_rate)
        report = process.report
        if report.phase != Phase.RUNNING:
            return
        if roll < 0.25:
            lines = self.lines.setdefault(report.attempt_id, [])
            lines.append(f"{report.attempt_id} {self.name} {len(lines)}\n")
            report.log_bytes += len(lines[-1])
        elif roll < 0.4:
            report.milestones.last_step_ms = report.elapsed_ms
        elif roll < 0.5:
            report.milestones.snapshot_ms = report.elapsed_ms
        elif roll < 0.54:
            report.failure = Failure(code="gpu_error", message="xid", platform_fault=True)
        elif roll < 0.75:
            self.exit(process.assignment.job_id, 0 if roll < 0.71 else 1)
            if self.chance.random() < 0.7:  # It has files to deliver.
                report.phase = Phase.EXITED

    def speak(self):
        if self.link is None:
            return
        messages = []
        for attempt_id, process in self.processes.items():
            process.follow(process.assignment, self.world.now, self.clock_rate)
            start, text = self._sent_bytes.get(attempt_id), "".join(self.lines.get(attempt_id, ()))
            if start is not None and start < len(text):
                messages.append(
                    LogPiece(attempt_id=attempt_id, start=start, end=len(text), text=text[start:])
                )
                self._sent_bytes[attempt_id] = len(text)
        reports = [process.report.model_copy(deep=True) for process in self.processes.values()]
        self.in_flight += [
            (self.link, message) for message in (*messages, Report(attempts=reports))
        ]

    def deliver(self, faults=True):
        late = []
        while self.in_flight:
            link, message = self.in_flight.pop(0)
            if faults and self.chance.random() < 0.1:
                late.append((link, message))  # It comes again, after newer ones.
            try:
                link.receive(message)
            except LogGap:
                self.drop_connection()
        self.in_flight = late

    def reboot(self):
        self.processes = {}
        self.drop_connection()
