"""A pool, as its operator describes it. docs/fleet.md explains each key."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gardu.client.transport import checked_url
from gardu.spec.fields import (
    Count,
    Image,
    Input,
    Name,
    Note,
    Seconds,
    Slug,
    Text,
    field_error,
    fold_case,
    listed,
)

ProviderName = Literal["ssh", "kubernetes", "slurm", "ec2", "command", "manual"]
RuntimeName = Literal["container", "sandbox", "process"]

_BLOCKS = ("ssh", "kubernetes", "slurm", "ec2", "command")
_CREDENTIALS = {
    "ssh": ("private_key", "passphrase"),
    "slurm": ("private_key", "passphrase"),
    "kubernetes": ("token",),
    "ec2": ("access_key_id", "secret_access_key", "session_token"),
    "manual": (),
}


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("must be an absolute path")
    return path


def _host_key(line: str) -> str:
    """From a `.pub` file or a line of `known_hosts`, the key alone."""
    words = line.split()
    for place, word in enumerate(words[:-1]):
        if word.startswith(("ssh-", "ecdsa-")) and words[place + 1].startswith("AAAA"):
            return f"{word} {words[place + 1]}"
    raise ValueError("is not a public key; copy the host's /etc/ssh/ssh_host_ed25519_key.pub")


_Path = Annotated[Note, AfterValidator(_absolute)]
_Url = Annotated[Note, AfterValidator(checked_url)]
_Long = Annotated[Text, Field(max_length=16_384)]
_Notes = Annotated[list[Note], Field(max_length=64), BeforeValidator(listed)]
_Positive = Annotated[Count, Field(ge=1)]


class SshHost(Input):
    address: Name
    host_key: Annotated[_Long, AfterValidator(_host_key)]
    user: Name = "root"
    port: Annotated[Count, Field(ge=1, le=65535)] = 22


class SshMachine(SshHost):
    name: Slug | None = Field(None, description="The node's name. By default, its address.")


class Install(Input):
    """How the agent gets onto a machine."""

    folder: Note = Field("gardu", description="For it and its data; relative to the home folder.")
    python: Note = "python3"
    torch: bool = Field(False, description="Install torch, for jobs that run with no image.")
    setup: _Long = Field("", description="Shell lines that run before the agent starts.")


class Ssh(Install):
    hosts: list[SshMachine] = Field(min_length=1, max_length=4096)


class Ec2(Install):
    image_id: Name
    instance_type: Name
    aws_region: Slug = Field("ap-southeast-3", description="Jakarta, by default.")
    subnet_id: Name | None = None
    security_group_ids: _Notes = Field([])
    placement_group: Name | None = None
    key_name: Name | None = None
    disk_gib: _Positive | None = None
    endpoint_url: _Url | None = None


class Command(Install):
    program: Slug = Field(description="A folder with `create`, `list` and `destroy` in it.")
    env: dict[Name, Note] = Field({}, max_length=64)
    hosts: Annotated[list[Slug], Field(max_length=4096)] = Field(
        [], description="Where the pool is a fixed set of machines, their names."
    )
    timeout: Annotated[Seconds, Field(ge=1)] = 300


class Kubernetes(Input):
    url: _Url | None = Field(None, description="By default, the cluster that the worker runs in.")
    ca_certificate: _Long | None = None
    namespace: Slug = "gardu"
    gpu_resource: Name = "nvidia.com/gpu"
    cpus_per_gpu: _Positive | None = None
    memory_gib_per_gpu: _Positive | None = None
    node_selector: dict[Note, Note] = Field({})
    extra_resources: dict[Note, Note] = Field({}, description="For each pod, such as RDMA's.")
    runtime_class: Name | None = None
    host_network: bool = False
    pull_secrets: _Notes = Field([])
    shared_claim: Name | None = Field(None, description="A volume claim that all pods can mount.")
    gang_timeout: Annotated[Seconds, Field(ge=1)] = 60
    customer_images: bool = False


class Slurm(Input):
    gardu: Note = Field("gardu", description="The program, as the compute nodes find it.")
    gres: Name = Field("gpu", description="Such as gpu:h100.")
    options: _Notes = Field([], description="For sbatch, such as --partition=gpu.")
    setup: _Long = Field("", description="Shell lines that run before the agents start.")
    login: SshHost | None = Field(None, description="Where Slurm's commands are, if not here.")
    spare_time: Seconds | None = Field(
        None, description="Added to a job's max_runtime for --time. By default, 9 hours."
    )


class PoolSpec(Input):
    name: Annotated[Slug, Field(max_length=30)]
    provider: Annotated[ProviderName, BeforeValidator(fold_case)]
    gpu_type: Slug
    gpus_per_node: Annotated[Count, Field(ge=1, le=1024)]
    region: Slug | None = None
    fabric: Slug | None = Field(None, description="By default, the pool is a fabric of its own.")
    min_nodes: Count = 0
    max_nodes: Annotated[Count, Field(le=4096)] | None = None
    idle_timeout: Seconds = 600
    boot_timeout: Annotated[Seconds, Field(ge=1)] | None = None
    runtime: Annotated[RuntimeName, BeforeValidator(fold_case)] | None = None
    image: Image | None = Field(None, description="For jobs that name none.")
    exclusive: bool = Field(False, description="A node runs one job at a time.")
    power_budget_watts: _Positive | None = None
    gpu_watts: _Positive | None = Field(None, description="What a working GPU counts for.")
    shared_dir: _Path | None = None
    cache_dir: _Path | None = Field(None, description="On each node's own disk.")
    cache_gb: _Positive | None = None
    expose: Annotated[list[_Path], BeforeValidator(listed)] = Field(
        [], description="Folders of a node that its jobs may read."
    )
    server_url: _Url | None = Field(None, description="Where the nodes reach the API.")
    ssh: Ssh | None = None
    kubernetes: Kubernetes | None = None
    slurm: Slurm | None = None
    ec2: Ec2 | None = None
    command: Command | None = None
    credentials: dict[Name, _Long] | None = Field(
        None, description="Stored encrypted and never shown. Left out, they stay as they are."
    )

    @property
    def is_single_use(self) -> bool:
        """Whether each attempt gets nodes of its own, which another engine places."""
        return self.provider in ("kubernetes", "slurm")

    @property
    def host_names(self) -> list[str]:
        """Its nodes, where it is a fixed set of machines."""
        if self.ssh:
            return [host.name or host.address.lower().replace(":", "-") for host in self.ssh.hosts]
        return self.command.hosts if self.command else []

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        given = {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}
        provider = fold_case(given.get("provider"))
        return {provider: {}} | given if provider in _BLOCKS else given

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        hosts = self.host_names
        if len(set(hosts)) < len(hosts):
            raise field_error(self.provider, "two hosts have the same name")
        for name in hosts:
            if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
                raise field_error(self.provider, f"the host {name!r} needs a 'name' for its node")
        if self.provider == "manual" and (self.min_nodes or self.max_nodes is not None):
            raise field_error("max_nodes", "a manual pool is as large as the nodes that join it")
        if self.max_nodes is None and not hosts and self.provider != "manual":
            raise field_error("max_nodes", "is required")
        if hosts and (self.max_nodes or 0) > len(hosts):
            raise field_error("max_nodes", f"is more than the {len(hosts)} hosts that are listed")
        if self.min_nodes > (len(hosts) if self.max_nodes is None else self.max_nodes):
            raise field_error("min_nodes", "is more than the pool's largest size")
        if self.power_budget_watts and not self.gpu_watts:
            raise field_error("gpu_watts", "is required with a power budget; 700 for an H100")
        return self

    @model_validator(mode="after")
    def _suits_its_provider(self) -> Self:
        for block in _BLOCKS:
            if block != self.provider and getattr(self, block):
                raise field_error(block, f"does not apply to the provider {self.provider}")
        unused = {
            "kubernetes": ("min_nodes", "fabric", "runtime", "shared_dir", "expose"),
            "slurm": ("min_nodes", "fabric", "runtime", "image"),
            "manual": ("runtime", "shared_dir", "cache_dir", "cache_gb", "expose"),
        }
        for key in unused.get(self.provider, ()):
            if getattr(self, key):
                raise field_error(key, f"does not apply to the provider {self.provider}")
        if self.kubernetes and not self.image:
            raise field_error("image", "is required; build one from deploy/job.Dockerfile")
        if self.image and self.runtime not in (None, "container"):
            raise field_error("image", "needs the runtime container")
        for key in self.credentials or ():
            if key not in (known := _CREDENTIALS.get(self.provider, (key,))):
                hint = f"its keys are {', '.join(known)}" if known else "it takes none"
                raise field_error("credentials", f"{self.provider} has no '{key}'; {hint}")
        return self
