from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index, LargeBinary, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gardu.messages import Message
from gardu.protocol.agent import Attached, Milestones, Phase
from gardu.spec.job import JobSpec
from gardu_server.billing.metering.rules import Terms
from gardu_server.core.tables import Json, Key, Table
from gardu_server.jobs import workloads


def attached(volume_ids: str, spec: JobSpec) -> list[Attached]:
    return [
        Attached(id=id_, name=entry.name, is_writable=entry.is_writable, path=entry.folder)
        for id_, entry in zip(volume_ids.split(), spec.volume_entries, strict=True)
    ]


def keep_seconds(spec: JobSpec, retry_count: int) -> int | None:
    """For how long an attempt is kept if it fails. One that will be tried again is not."""
    return spec.keep_on_failure if retry_count >= spec.retries else None


class Job(Table):
    __tablename__ = "jobs"
    __table_args__ = (Index(None, "org_id", "id"), Index(None, "state", "org_id", "id"))

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    stored_spec: Mapped[Json] = mapped_column("spec")  # Read it through `spec`.
    created_at: Mapped[datetime]

    # What the scheduler and the meter need of the spec.
    gpu_type: Mapped[str]
    region: Mapped[str | None]
    nodes: Mapped[int]
    gpus_per_node: Mapped[int]
    millicpus: Mapped[int | None]  # For each node. None is its GPUs' share, as for memory.
    max_mbit_per_s: Mapped[int | None]  # Outbound, where the operator has capped this job.
    memory_mib: Mapped[int | None]
    topology: Mapped[str]
    is_exclusive: Mapped[bool]
    needs_image: Mapped[bool]
    # Of the shared mount that holds its checkpoints, and so must be on its nodes. See `Host`.
    mount_id: Mapped[str | None]
    volume_ids: Mapped[str]  # In the order of the spec's names, with spaces between.
    tier: Mapped[str]
    priority: Mapped[int]
    sweep_id: Mapped[str | None] = mapped_column(ForeignKey("sweeps.id"), index=True)
    schedule_id: Mapped[str | None]
    reservation_id: Mapped[str | None] = mapped_column(ForeignKey("reservations.id"))
    price_idr_per_gpu_hour: Mapped[int]
    list_price_idr_per_gpu_hour: Mapped[int]  # Before the organisation's discount.
    # The whole price of a job with no GPU, whose price for a GPU is 0.
    cpu_idr_per_hour: Mapped[int] = mapped_column(default=0, server_default="0")
    list_cpu_idr_per_hour: Mapped[int] = mapped_column(default=0, server_default="0")
    grace_seconds: Mapped[int]
    runtime_left_seconds: Mapped[int | None]
    cost_left_idr: Mapped[int | None]

    # Of an endpoint's replica.
    endpoint_id: Mapped[str | None] = mapped_column(ForeignKey("endpoints.id"))
    service: Mapped[Json | None]
    is_retiring: Mapped[bool] = mapped_column(default=False)

    state: Mapped[str]
    reason_code: Mapped[str | None]
    reason_message: Mapped[Message | None]
    deadline_at: Mapped[datetime | None] = mapped_column(index=True)
    not_before: Mapped[datetime | None]
    waiting_since: Mapped[datetime]  # What its age in the queue counts from.
    # GPUs have stood idle for it, so it keeps this place at the head of the queue.
    promise_rank: Mapped[int | None]
    finished_at: Mapped[datetime | None]
    cancel_requested: Mapped[bool] = mapped_column(default=False)
    exit_code: Mapped[int | None]
    event_count: Mapped[int] = mapped_column(default=0)
    attempt_count: Mapped[int] = mapped_column(default=0)
    retry_count: Mapped[int] = mapped_column(default=0)
    restart_count: Mapped[int] = mapped_column(default=0)
    # The platform interrupted it, so it goes ahead of the queue, and away from the nodes at fault.
    is_restarting: Mapped[bool] = mapped_column(default=False)
    suspect_node_ids: Mapped[list[str]] = mapped_column(JSON, default=list)

    # As in an agent's report. The first is its latest attempt's, and the second never changes.
    software: Mapped[Json | None] = mapped_column(deferred=True)
    pinned_packages: Mapped[Json | None] = mapped_column(deferred=True)

    @cached_property
    def workload(self) -> workloads.Workload:
        return workloads.load(self.stored_spec, self.service)

    @property
    def spec(self) -> JobSpec:
        return self.workload.spec

    @property
    def keep_seconds(self) -> int | None:
        return keep_seconds(self.spec, self.retry_count)

    def stay_in(self, region: str) -> None:
        """As if its spec had named it, so that its log and its outputs are stored there too."""
        self.region, self.stored_spec = region, self.stored_spec | {"region": region}
        vars(self).pop("workload", None)

    @property
    def terms(self) -> Terms:
        gpus = self.nodes * self.gpus_per_node
        rest = self.runtime_left_seconds, self.cost_left_idr, self.cpu_idr_per_hour
        return Terms(gpus, self.price_idr_per_gpu_hour, self.grace_seconds, *rest)


# The fields of the spec that queries look at.
JOB_NAME = Job.stored_spec["name"].as_string()
JOB_PROJECT = Job.stored_spec["project"].as_string()
JOB_CODE = Job.stored_spec["code"].as_string()
JOB_REGION = Job.stored_spec["region"].as_string()


class Dependency(Table):
    """A waiting job, and one that has yet to succeed before it may start."""

    __tablename__ = "dependencies"

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    after_job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"), index=True)


class Sweep(Table):
    __tablename__ = "sweeps"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    member_id: Mapped[str] = mapped_column(ForeignKey("members.id"))
    name: Mapped[str]
    grid: Mapped[Json]
    max_concurrent: Mapped[int | None]
    created_at: Mapped[datetime]


class Forecast(Table):
    """Each waiting job's place and estimated start. One start moves them all, hence one row."""

    __tablename__ = "forecasts"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    by_job_id: Mapped[Json]


class JobEvent(Table):
    __tablename__ = "job_events"

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    number: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    state: Mapped[str]
    code: Mapped[str]
    message: Mapped[Message]


class Attempt(Table):
    """One run of a job on one gang of nodes."""

    __tablename__ = "attempts"
    __table_args__ = (UniqueConstraint("job_id", "number"),)

    id: Mapped[Key]
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"))
    org_id: Mapped[str]
    number: Mapped[int]
    reservation_id: Mapped[str | None] = mapped_column(ForeignKey("reservations.id"))
    master_address: Mapped[str | None]
    master_port: Mapped[int | None]
    has_private_network: Mapped[bool] = mapped_column(default=False, server_default=false())
    network_key: Mapped[str | None]  # Of a gang's private network.
    ssh_key: Mapped[str | None]  # Of a gang, from its launch until it closes.
    log_limit_bytes: Mapped[int]  # For each node.
    sealed_secrets: Mapped[Json | None]  # From its launch until it closes.

    # Where its nodes share no mount, they upload their checkpoints in rounds.
    stores_checkpoints: Mapped[bool] = mapped_column(default=False)
    mount_id: Mapped[str | None]  # Or else the mount that they share.
    begun_round: Mapped[int] = mapped_column(default=0)
    settled_round: Mapped[int] = mapped_column(default=0)
    round_snapshot_ms: Mapped[int | None]

    launched_at: Mapped[datetime | None]
    released_at: Mapped[datetime | None]  # When its commands were allowed to start.
    started_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    # Set if its meter closed and its GPUs went to other jobs while it still delivered its files.
    freed_at: Mapped[datetime | None]
    closed_at: Mapped[datetime | None] = mapped_column(index=True)

    # Where it is billed by what Kubernetes saw. See `reporting/pod_times.py`.
    pods_ms: Mapped[int | None]  # None for any other attempt.
    pods_seen_at: Mapped[datetime | None]
    pods_deleted_at: Mapped[datetime | None]
    is_disrupted: Mapped[bool] = mapped_column(default=False, server_default=false())

    # Why it is being stopped, or how it ended.
    reason_code: Mapped[str | None]
    reason_message: Mapped[Message | None]
    blame: Mapped[str | None]
    exit_code: Mapped[int | None]
    is_secondary: Mapped[bool] = mapped_column(default=False)
    stop_grace_seconds: Mapped[int | None]
    stopped_at_ms: Mapped[int | None]

    job: Mapped[Job] = relationship(lazy="joined", innerjoin=True)
    nodes: Mapped[list["AttemptNode"]] = relationship(
        lazy="joined", order_by="AttemptNode.node_rank"
    )

    @property
    def price_idr_per_gpu_hour(self) -> int:
        return 0 if self.reservation_id else self.job.price_idr_per_gpu_hour

    @property
    def outbound_bytes(self) -> int | None:
        if not self.has_private_network:  # Nothing has counted them.
            return None
        return sum(node.outbound_bytes or 0 for node in self.nodes)

    @property
    def heard_ms(self) -> int:
        """How far every node has been heard; once all have ended, the attempt's length."""
        unended = [node for node in self.nodes if node.is_cut_off or node.phase < Phase.EXITED]
        if unended:
            return min(node.elapsed_ms for node in unended)
        return max(node.elapsed_ms for node in self.nodes)

    @property
    def is_timed_by_pods(self) -> bool:
        return self.pods_ms is not None

    @property
    def billed_ms(self) -> int:
        return self.heard_ms if self.pods_ms is None else self.pods_ms

    @property
    def has_own_agents(self) -> bool:
        """Pods or a Slurm allocation, which were made for it and hold their GPUs until they end."""
        return self.nodes[0].agent_id != self.nodes[0].node_id

    @property
    def is_kept(self) -> bool:
        """It has failed, and has not been told to stop yet. See `ending/keeping.py`."""
        return self.reason_code is not None and self.stop_grace_seconds is None

    @property
    def was_kept(self) -> bool:
        """So a cancel has only ended the keeping, and its failure stands."""
        return self.job.keep_seconds is not None and self.blame == "job"

    @property
    def has_exited(self) -> bool:
        return all(node.phase >= Phase.EXITED for node in self.nodes)

    @property
    def milestones(self) -> Milestones:
        """The whole gang's. Any node may report for it."""

        def pick(choose: Callable[..., int | None], values: Iterable[int | None]) -> int | None:
            return choose((value for value in values if value is not None), default=None)

        return Milestones(
            first_step_ms=pick(min, (node.first_step_ms for node in self.nodes)),
            last_step_ms=pick(max, (node.last_step_ms for node in self.nodes)),
            snapshot_ms=pick(max, (node.snapshot_ms for node in self.nodes)),
            stalled_ms=max(node.stalled_ms for node in self.nodes),
        )

    def useful_work(self, ran_ms: int) -> Milestones:
        return self.job.workload.useful_work(self.milestones, self.nodes[0].serving_ms, ran_ms)


class AttemptNode(Table):
    """One node's part in an attempt."""

    __tablename__ = "seats"
    __table_args__ = (Index(None, "agent_id", "phase"),)

    attempt_id: Mapped[Key] = mapped_column(ForeignKey("attempts.id"))
    node_rank: Mapped[int] = mapped_column(primary_key=True)
    node_id: Mapped[str] = mapped_column(ForeignKey("nodes.id"))  # Whose GPUs it has claimed.
    # The node that runs it: the same one, or one that is made for this attempt alone.
    agent_id: Mapped[str]
    node_name: Mapped[str]
    pool_image: Mapped[str | None]
    address: Mapped[str | None]
    ssh_port: Mapped[int | None]
    has_joined_gang: Mapped[bool] = mapped_column(default=False, server_default=false())
    outbound_bytes: Mapped[int | None]
    devices: Mapped[list[int]] = mapped_column(JSON)
    phase: Mapped[int] = mapped_column(default=Phase.PREPARING)
    elapsed_ms: Mapped[int] = mapped_column(default=0)
    # Its processes were never seen to end, so its last sign of life is the attempt's end.
    is_cut_off: Mapped[bool] = mapped_column(default=False)
    finished_well: Mapped[bool] = mapped_column(default=False)
    hogs_memory: Mapped[bool] = mapped_column(default=False)
    progress: Mapped[Json | None]
    # As 0.1.0 stored the loss and the speed. It is read only where there are no metrics.
    curve: Mapped[list[Any]] = mapped_column(JSON, default=list, deferred=True)
    metric_curves: Mapped[Json | None] = mapped_column(deferred=True)  # A `Curve` by name.
    # The same with only the last point of each, which is all that ranking a large sweep reads.
    metric_summaries: Mapped[Json | None] = mapped_column(deferred=True)
    first_step_ms: Mapped[int | None]
    last_step_ms: Mapped[int | None]
    quiet_ms: Mapped[int | None]  # With no sign of life, up to `elapsed_ms`.
    snapshot_ms: Mapped[int | None]
    stalled_ms: Mapped[int] = mapped_column(default=0)
    saved_round: Mapped[int] = mapped_column(default=0)
    is_serving: Mapped[bool] = mapped_column(default=False)
    serving_ms: Mapped[int | None]  # When a replica first took requests.
    has_checkpoints: Mapped[bool] = mapped_column(default=False, server_default=false())
    has_undelivered: Mapped[bool] = mapped_column(default=False, server_default=false())
    delivered_bytes: Mapped[int | None]  # Changes whenever the delivery makes progress.
    delivery: Mapped[Json | None]  # A `DeliveryProgress`.
    crowds_disk: Mapped[bool] = mapped_column(default=False, server_default=false())
    # Somebody has asked to get in, so its agent keeps a link to each API process.
    needs_links: Mapped[bool] = mapped_column(default=False, server_default=false())


def devices_on_agent(node: AttemptNode) -> list[int]:
    """An agent that is made for one attempt sees only that attempt's GPUs, numbered from 0."""
    return node.devices if node.agent_id == node.node_id else list(range(len(node.devices)))


class Undelivered(Table):
    """One node's files of an attempt that it could not deliver, and is keeping."""

    __tablename__ = "undelivered"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    attempt_id: Mapped[str] = mapped_column(ForeignKey("attempts.id"))
    attempt: Mapped[int]
    node_rank: Mapped[int]
    agent_id: Mapped[str]
    node: Mapped[str]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    extensible_until: Mapped[datetime]
    fetch_id: Mapped[str | None]  # Of the last download that was asked for.
    skip_files: Mapped[int] = mapped_column(default=0)


class LogHead(Table):
    """A job's log size. Its row lock orders the writers without holding up the organisation."""

    __tablename__ = "log_heads"

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    size_bytes: Mapped[int]
    # Set once the log has been moved to a store.
    archived_at: Mapped[datetime | None] = mapped_column(index=True)
    sha256: Mapped[str | None]
    store: Mapped[str | None]


class LogChunk(Table):
    __tablename__ = "log_chunks"
    __table_args__ = (Index(None, "source", "source_end"),)

    job_id: Mapped[Key] = mapped_column(ForeignKey("jobs.id"))
    end_offset: Mapped[int] = mapped_column(primary_key=True)
    # The attempt and rank that wrote it, and how far into that node's own log file it reaches.
    source: Mapped[str | None]
    source_end: Mapped[int | None]
    data: Mapped[bytes] = mapped_column(LargeBinary)


class Reservation(Table):
    __tablename__ = "reservations"
    __table_args__ = (Index(None, "org_id", "id"),)

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    gpu_type: Mapped[str]
    region: Mapped[str | None]
    nodes: Mapped[int]
    gpus_per_node: Mapped[int]
    is_dedicated: Mapped[bool]
    duration_seconds: Mapped[int]
    starts_at: Mapped[datetime | None]
    ends_at: Mapped[datetime | None] = mapped_column(index=True)
    price_idr: Mapped[int]
    refunded_idr: Mapped[int]
    note: Mapped[str]
    devices_by_node: Mapped[Json]  # Empty until it is booked.
    created_at: Mapped[datetime]
    booked_at: Mapped[datetime | None]
    cancelled_at: Mapped[datetime | None]
