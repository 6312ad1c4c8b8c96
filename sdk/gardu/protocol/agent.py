"""What an agent and the server say to each other. See docs/internals/architecture.md.

Each message holds a whole state, never a change, so one that is lost or doubled does no harm.
Telemetry alone is sent once: a lost message leaves a gap in a chart.
An older agent keeps working, so only add: to its messages, fields with defaults.
"""

from enum import IntEnum, StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, field_validator, model_validator

from gardu.curves import MOST_METRICS, MOST_POINTS, Curve, Value
from gardu.models import Changed, Manifest, Output, VolumeFile
from gardu.protocol.message_field import AnyMessage, OneLineMessage
from gardu.spec.fields import Name, Note, Slug, Text
from gardu.spec.job_folder import JobFolder

CPU_TYPE = "cpu"
NO_GPU_TYPE = "none"  # Of a job with no GPU, which may then run on a node of any type.
SLICE_MARK = "-mig-"  # In the name of a type that is a slice of a GPU.
# Past its share of the log limit, a node keeps this much of its last output for the end.
LOG_TAIL_BYTES = 64 * 1024
SHORTEST_MASKED_BYTES = 4  # A shorter line of a secret would mask half of any log.
# A close code of our own, so that no proxy's refusal can make an agent give up its jobs.
UNKNOWN_NODE_CLOSE_CODE = 4401
MOST_CACHED_VOLUMES = 256
# In place of a volume's id: the job's own checkpoints, those that it starts from, and its outputs.
CHECKPOINTS, RESUMED, OUTPUTS = "checkpoints", "resumed", "outputs"
LAST_ROUND = 10**9
OPTIONS_VARIABLE = "GARDU_RECIPE"
# Where a recipe's preparation may keep tokenised data, and how much of it.
TOKEN_CACHE_VARIABLE, TOKEN_CACHE_BYTES_VARIABLE = "GARDU_TOKEN_CACHE", "GARDU_TOKEN_CACHE_BYTES"
SOCKET_NAME = "engine.sock"  # In TMPDIR. Where a replica's engine, or a notebook, listens.
FETCH_SECONDS = 30  # For a node to begin sending its undelivered files.
MOST_OWNER_IDS = 5000
MOST_MOUNT_TASKS = 100
MOST_CONFLICTS = 20  # Named in one message.
MOST_PACKAGES = 5000
MOST_BYTES = 10**15
BAD_INPUT_EXIT_CODE = 65  # Of a recipe, whose last lines then say what is wrong.
REFUSAL_FILE = "refusal.json"  # In HOME. The same, as a message that can be translated.

_Milliseconds = Annotated[int, Field(ge=0, le=10**12)]
_Offset = Annotated[int, Field(ge=0, le=MOST_BYTES)]
_Path = Annotated[Text, Field(max_length=1200)]
_Figure = Annotated[float, Field(ge=0, le=10**12)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.!+]{1,100}$")]
_Package = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,100}$")]
Versions = Annotated[dict[_Package, Version], Field(max_length=MOST_PACKAGES)]


class Phase(IntEnum):
    """How far one node has come with one attempt. It only ever rises."""

    PREPARING = 0
    READY = 1
    RUNNING = 2
    EXITED = 3  # Every process is gone, so the node's time is final.
    DONE = 4  # The log and the outputs are delivered.


class Join(BaseModel):
    token: Note
    name: Slug
    # Made by the agent and saved first, so that a join whose answer is lost can be repeated.
    credential: Annotated[Note, Field(min_length=32)]


class Wiring(BaseModel):
    """A label for each of a node's GPUs. Those with the same label are joined in that way."""

    nvlink: list[int]
    pcie_switch: list[int]
    numa: list[int]


class Hardware(BaseModel):
    """What discovery found, for the operator to see."""

    model: Note
    memory_mib: int | None  # None where the GPU shares the host's memory.
    power_limit_watts: int | None
    driver: Note
    links: list[list[Name]] | None
    infiniband: list[Note]


class Protection(StrEnum):
    """What a node needs to serve several organisations at once."""

    NETWORK = "network"  # A private network with outbound rules, for a job on one node.
    GANG_NETWORK = "gang_network"  # The same across nodes.
    CPU = "cpu"
    MEMORY = "memory"
    PROCESSES = "processes"
    SCRATCH = "scratch"


class MissingProtection(BaseModel):
    protection: Protection
    reason: OneLineMessage
    fix: OneLineMessage


class Allocatable(BaseModel):
    """What all of a node's jobs may use together. By default each gets its GPUs' share."""

    cpus: float = Field(gt=0, le=10**5)
    memory_mib: int = Field(gt=0, lt=2**31)


class Spare(BaseModel):
    """What a node has beside its `Allocatable`, for jobs with no GPU alone."""

    cpus: float = Field(0, ge=0, le=10**5)
    memory_mib: int = Field(0, ge=0, lt=2**31)


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    gpu_type: Slug
    gpus: int = Field(ge=1, le=1024)
    address: Name
    wiring: Wiring | None = None
    version: Name | None = None  # Of Gardu.
    runtime: Slug = "process"
    hardware: Hardware | None = None
    host_memory_mib: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    fault: OneLineMessage | None = None
    has_shared_dir: bool = True
    mount_id: Name | None = None  # The same on all the nodes that share that folder.
    # The machine, as Kubernetes or Slurm names it.
    host: Annotated[str, Field(pattern="^[A-Za-z0-9_.-]{1,253}$")] | None = None
    # None from an agent that knows of no protections, and so has none.
    missing_protections: Annotated[list[MissingProtection], Field(max_length=16)] | None = None
    allocatable: Allocatable | None = None
    spare: Spare | None = None  # None from an agent that cannot run a job with no GPU.

    @model_validator(mode="after")
    def _wiring_covers_the_gpus(self) -> Self:
        if any(len(labels) != self.gpus for _, labels in self.wiring or ()):
            raise ValueError("the wiring needs one label for each GPU")
        return self


class Failure(BaseModel):
    code: Slug
    message: AnyMessage  # It follows "On NODE (node N), ", so it starts in lower case.
    platform_fault: bool = False
    retriable: bool = True  # False where the same job would only fail the same way.
    allows_grace: bool = False  # The node is still whole, so the gang can save before it ends.
    is_secondary: bool = False  # It only lost a peer, so the cause is likely on another node.
    exit_code: int | None = Field(None, ge=0, le=255)


class Milestones(BaseModel):
    """What the job has written to its progress file, in time since its command started."""

    first_step_ms: _Milliseconds | None = None
    last_step_ms: _Milliseconds | None = None
    snapshot_ms: _Milliseconds | None = None  # Of the last complete checkpoint.
    stalled_ms: _Milliseconds = 0  # In all, waiting for checkpoints.


CurvePoint = tuple[FiniteFloat, Value | None, FiniteFloat | None]  # Step, loss, tokens/s.


class DeliveryProgress(BaseModel):
    """What a node has to save once the command has ended, and how much of it is saved."""

    files: _Offset = 0
    size_bytes: _Offset = 0
    done_files: _Offset = 0
    done_bytes: _Offset = 0


class Software(BaseModel):
    """What a job runs with."""

    python: Version | None = None
    image: Note | None = None  # Its id.
    inherited: Versions = {}  # The node's or the image's own.
    installed: Versions = {}  # For the job, or by it.


class AttemptReport(BaseModel):
    attempt_id: Name
    phase: Phase
    master_port: int | None = Field(None, ge=1, le=65535)
    ssh_port: int | None = Field(None, ge=1, le=65535)  # For the gang's other nodes.
    elapsed_ms: _Milliseconds | None = None  # Since the command started, on a monotonic clock.
    ended_ago_ms: _Milliseconds = 0
    end_unknown: bool = False  # The processes vanished at some time after the last report.
    succeeded: bool = False  # The command exited with 0, and nobody had signalled it.
    is_kept: bool = False  # It has its `failure`, and is left running for people to get in.
    hogs_memory: bool = False  # If the node goes silent now, this job has used up its memory.
    is_serving: bool = False  # A replica takes requests, or is finishing its last ones.
    quiet_ms: _Milliseconds = 0  # For how long it has been seen to do nothing on this node.
    has_checkpoints: bool = False  # On the shared mount, whether or not it has reported one.
    has_uncopied_checkpoints: bool = False  # The store's copy of those is not complete.
    has_undelivered: bool = False  # Files that the server does not have yet, or cannot take.
    delivered_bytes: _Offset = 0  # It grows while the delivery makes progress.
    delivery: DeliveryProgress | None = None
    crowds_disk: bool = False  # While its files are here, another job could not have its share.
    has_joined_gang: bool = False  # Its end of the gang's private network is up.
    outbound_bytes: _Offset = 0  # What has left the private network from this node.
    milestones: Milestones = Milestones()
    failure: Failure | None = None
    log_bytes: _Offset = 0
    progress: dict[str, Any] | None = None
    curve: list[CurvePoint] = Field([], max_length=MOST_POINTS)  # From the agents of 0.1.0.
    software: Software | None = None  # From node 0, once on each connection and when it changes.
    pinned_packages: Versions | None = None  # What pip chose here, until the job has its own.

    @field_validator("progress")
    @classmethod
    def _has_step(cls, line: dict[str, Any] | None) -> dict[str, Any] | None:
        if line is not None and not isinstance(line.get("step"), int | float):
            raise ValueError("a progress line needs a numeric step")
        return line


class SelfTest(BaseModel):
    id: Name
    problem: OneLineMessage | None


class Condition(BaseModel):
    fault: OneLineMessage | None = None  # Of the hardware. It stands until a self-test has passed.
    self_test: SelfTest | None = None  # The last one's result.
    cached_volume_ids: list[Name] = Field([], max_length=MOST_CACHED_VOLUMES)


class Report(BaseModel):
    type: Literal["report"] = "report"
    attempts: list[AttemptReport]
    leaving: bool = False
    condition: Condition = Condition()


class GpuSample(BaseModel):
    """One GPU through one interval. None is what the hardware does not report."""

    device: int = Field(ge=0, le=1023)
    attempt_id: Name | None = None
    age_ms: _Milliseconds = 0  # Since the interval ended.
    seconds: float = Field(gt=0, le=86400)
    utilisation_percent: Annotated[float, Field(ge=0, le=100)] | None = None
    memory_used_mib: Annotated[int, Field(ge=0, le=10**9)] | None = None  # The most.
    temperature_c: _Figure | None = None  # The highest.
    energy_joules: _Figure | None = None
    clock_fraction: _Fraction | None = None  # Of its top speed.
    hot_fraction: _Fraction = 0  # Of the time, slowed down by heat.
    power_capped_fraction: _Fraction = 0


class Telemetry(BaseModel):
    type: Literal["telemetry"] = "telemetry"
    samples: list[GpuSample] = Field(max_length=4096)


class LogPiece(BaseModel):
    type: Literal["log"] = "log"
    attempt_id: Name
    start: _Offset
    end: _Offset
    text: str


class Metrics(BaseModel):
    """All of an attempt's on this node. They are apart from reports, which go more often."""

    type: Literal["metrics"] = "metrics"
    attempt_id: Name
    curves: dict[Annotated[Text, Field(max_length=200)], Curve] = Field(max_length=MOST_METRICS)

    @field_validator("curves")
    @classmethod
    def _are_thinned(cls, curves: dict[str, Curve]) -> dict[str, Curve]:
        if not all(1 <= len(curve.points) <= MOST_POINTS for curve in curves.values()):
            raise ValueError(f"a curve has from 1 to {MOST_POINTS} points")
        return curves


AgentMessage = Annotated[
    Hello | Report | LogPiece | Telemetry | Metrics, Field(discriminator="type")
]


class Attached(BaseModel):
    id: str
    name: str
    is_writable: bool
    path: str = ""  # Only this folder of it is fetched.
    version: int = 0  # When it rises, there are changes to fetch.
    flush_number: int = 0  # When it rises, a snapshot is waiting for the job's writes.


class Listing(BaseModel):
    """For the agents of 0.1.0."""

    files: list[VolumeFile]


class MirrorManifest(Manifest):
    """What has changed since a version, or everything if the server no longer knows that."""

    timeline: str  # After a restore it is another, and earlier versions mean nothing.
    is_whole: bool
    removed: list[str] = Field([])
    own: list[str] = Field([])  # The paths among `entries` that this mirror itself has saved.


class MirrorChanged(Changed):
    conflicts: list[str] = Field([])  # Another writer has changed them, so they were not saved.
    # Nor were these: they lie below a conflict, or are no longer there.
    skipped: list[str] = Field([])
    timeline: str = ""  # As in `MirrorManifest`.


class Conflicts(BaseModel):
    """Paths that two writers have changed, each with the path that keeps this node's version."""

    kept_as: Annotated[dict[_Path, _Path], Field(min_length=1, max_length=MOST_CONFLICTS)]
    count: int = Field(ge=1)


class WriterState(BaseModel):
    """Of a node whose job can write to a volume."""

    flush_number: int = Field(0, ge=0, le=MOST_BYTES)  # It has saved all that this one waits for.
    is_done: bool = False  # The job has ended, and everything is saved.


class Round(BaseModel):
    """Of uploading the checkpoint folders. Node 0 begins one, and then every node saves it."""

    number: int = Field(ge=1, le=LAST_ROUND)
    is_saved: bool = False
    snapshot_ms: _Milliseconds | None = None


class Service(BaseModel):
    """What makes a job a replica of an endpoint."""

    endpoint: str
    has_port: bool  # Or it listens on SOCKET_NAME.
    port: int | None  # Left out, the agent picks one.
    health_path: str
    startup_seconds: int


class OutputsListing(BaseModel):
    """For the agents of 0.1.0."""

    files: list[Output]  # Each path starts with its job's id.


class Peer(BaseModel):
    address: str  # Of the machine.
    has_joined: bool = False
    has_started: bool = False  # Its command.


class GangNetwork(BaseModel):
    key: str = Field(
        repr=False
    )  # Random. Each node derives all the VNIs and MAC addresses from it.
    peers: list[Peer]  # By rank, with this node among them.


class SshPeer(BaseModel):
    address: str  # Of the machine.
    port: int | None  # None where its agent is too old to have one.


class OutboundPolicy(BaseModel):
    """What a job may reach outside its private network. A change applies to a running job."""

    is_enabled: bool = True  # If not, it reaches nothing at all.
    allowed: list[str] = []  # Besides the internet. Each is a `Destination`.
    allows_mail: bool = False
    max_mbit_per_s: int | None = None


class Assignment(BaseModel):
    attempt_id: str
    job_id: str
    org_id: str
    attempt_number: int
    node_rank: int
    nodes: int
    devices: list[int]
    command: str | list[str]
    env: dict[str, str]
    recipe: str | None  # Its options, as JSON.
    prepare_command: list[str] | None
    prepare_timeout_seconds: int
    hub_model: str | None
    reads_outputs: bool  # For the agents of 0.1.0, which know no `job_folders`.
    job_folders: list[JobFolder] = []
    service: Service | None
    is_notebook: bool
    dev_idle_seconds: int | None = None  # Set for a dev machine.
    is_retiring: bool  # A replica is to finish its requests, and take no more.
    needs_links: bool = False  # Somebody has asked to get in.
    # These two are sent only until the command has started, and are never saved on the node.
    secrets: dict[str, str] = Field({}, repr=False)
    registry_login: str | None = Field(None, repr=False)
    image: str | None
    pool_image: str | None
    requirements: list[str]
    python: str | None = None
    setup: str | None = None
    # The versions that pip chose on the job's first node. The others and later attempts get them.
    pinned_packages: dict[str, str] | None = None
    install_timeout_seconds: int
    code_id: str | None
    volumes: list[Attached]
    resume_from: str | None
    stores_checkpoints: bool  # The gang has no shared mount.
    begun_round: int
    settled_round: int
    inputs: str | None
    outputs: list[str] | None = None
    keep_seconds: int | None = None  # For how long it is to outlive its command's failure.
    grace_seconds: int
    master_address: str
    master_port: int | None
    phase: Phase  # As far as the server knows.
    may_start: bool
    stop_grace_seconds: int | None  # Set when the attempt must stop.
    wants_stacks: bool  # Before it stops, each rank's Python stack is to go in the log.
    cut_off_seconds: int
    mtbf_seconds: int
    log_received_bytes: int
    log_limit_bytes: int
    max_unpacked_bytes: int
    max_output_bytes: int
    # For each node, if the spec asks. Otherwise the job gets its GPUs' share of `Allocatable`.
    cpus: float | None = None
    memory_mib: int | None = None
    # Sent until the command has started, to a gang whose nodes all have that protection.
    gang_network: GangNetwork | None = None
    node_addresses: list[str] = []  # By rank. Sent for as long, to pods, which name them.
    launch: Literal["all", "head"] = "all"
    sweep_id: str | None = None
    ssh_key: str | None = Field(None, repr=False)  # Random. A gang's SSH keys are derived from it.
    ssh_peers: list[SshPeer] = []  # By rank. Sent from `may_start` until the command has started.
    has_private_network: bool = False  # So a node that can no longer make one must refuse it.
    outbound: OutboundPolicy = OutboundPolicy()
    rdma_pkey: int | None = None  # The organisation's InfiniBand partition.


class Undelivered(BaseModel):
    """An ended attempt whose files the node is to keep."""

    attempt_id: str
    fetch_id: str | None  # A new one asks the node to send them.
    skip_files: int


class OwnerIds(BaseModel):
    """Of organisations and jobs. A node sends those it has files of, and gets the erased."""

    ids: list[Name] = Field(max_length=MOST_OWNER_IDS)


class MountTask(BaseModel):
    """A folder on the shared mount, to bring into step with the store or else to delete."""

    subject_id: Annotated[str, Field(pattern=r"^(vol|job)_\w+$")]  # A job's is its checkpoints.
    org_id: Annotated[str, Field(pattern=r"^org_\w+$")]
    request_number: int = Field(ge=0, le=MOST_BYTES)
    needs_scan: bool  # A node may have left writes in it that the store lacks.
    should_delete: bool


class MountTasks(BaseModel):
    tasks: list[MountTask]


class MountResult(BaseModel):
    task: MountTask
    was_found: bool


class Desired(BaseModel):
    """Everything that a node should be running. Whatever else it runs has been replaced."""

    assignments: list[Assignment]
    heartbeat_seconds: float
    telemetry_seconds: float
    self_test_id: str | None
    undelivered: list[Undelivered] = []
    erasures: int = 0  # How many organisations have been erased.
    mount_requests: int = 0  # It changes with the `MountTask`s of any mount, and is 0 with none.
