"""A pool, as its operator describes it. See docs/operators/fleet.md."""

import ipaddress
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gardu.errors import FieldError
from gardu.messages import Message
from gardu.spec.destination import Destinations
from gardu.spec.fields import (
    AnyCase,
    Count,
    Image,
    Input,
    Name,
    Note,
    Period,
    PositiveCount,
    Seconds,
    Slug,
    Text,
    fold_case,
    listed,
    without_nulls,
)
from gardu.urls import checked_url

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
        raise ValueError(Message("spec.absolute_path"))
    return path


def _host_key(line: str) -> str:
    """From a `.pub` file or a line of `known_hosts`, the key alone."""
    words = line.split()
    for place, word in enumerate(words[:-1]):
        if word.startswith(("ssh-", "ecdsa-")) and words[place + 1].startswith("AAAA"):
            return f"{word} {words[place + 1]}"
    raise ValueError(Message("spec.host_key"))


def _ip_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError(Message("spec.not_an_ip_address", text=text)) from None


_Address = Annotated[Note, AfterValidator(_ip_address)]
_Path = Annotated[Note, AfterValidator(_absolute)]
_Url = Annotated[Note, AfterValidator(checked_url)]
_Long = Annotated[Text, Field(max_length=16_384)]
_Notes = Annotated[list[Note], Field(max_length=64), BeforeValidator(listed)]


class SshHost(Input):
    address: Name = Field(description="The host name or IP address.")
    host_key: Annotated[_Long, AfterValidator(_host_key)] = Field(
        description="The host's public SSH key."
    )
    user: Name = Field("root", description="The user to log in as.")
    port: Annotated[Count, Field(ge=1, le=65535)] = Field(22, description="The SSH port.")


class SshMachine(SshHost):
    name: Slug | None = Field(None, description="The node's name. By default, its address.")


class Install(Input):
    """How the agent gets onto a machine."""

    folder: Note = Field("gardu", description="Where the agent goes, below the home folder.")
    python: Note = Field("python3", description="The Python that runs the agent.")
    torch: bool = Field(False, description="Install torch, for jobs that run with no image.")
    setup: _Long = Field("", description="Shell lines that run before the agent starts.")


class Ssh(Install):
    hosts: list[SshMachine] = Field(min_length=1, max_length=4096, description="Its machines.")


class Ec2(Install):
    image_id: Name = Field(description="The machine image (AMI).")
    instance_type: Name = Field(description="Such as p5.48xlarge.")
    aws_region: Slug = Field("ap-southeast-3", description="The AWS region; by default Jakarta.")
    subnet_id: Name | None = Field(None, description="The subnet to launch in.")
    security_group_ids: _Notes = Field([], description="The machines' security groups.")
    placement_group: Name | None = Field(None, description="The placement group to launch in.")
    key_name: Name | None = Field(None, description="An EC2 key pair for logging in.")
    disk_gib: PositiveCount | None = Field(None, description="The size of the root disk.")
    endpoint_url: _Url | None = Field(None, description="An EC2 API other than AWS's own.")


class Command(Install):
    program: Slug = Field(description="A folder with `create`, `list` and `destroy` in it.")
    env: dict[Name, Note] = Field({}, max_length=64, description="Variables for the programs.")
    hosts: Annotated[list[Slug], Field(max_length=4096)] = Field(
        [], description="Where the pool is a fixed set of machines, their names."
    )
    timeout: Period = Field(300, description="How long a program may take.")


class ServerPods(Input):
    namespace: Slug = Field(description="Their namespace.")
    labels: dict[Note, Note] = Field(min_length=1, description="Labels that they all have.")
    port: Annotated[Count, Field(ge=1, le=65535)] = Field(8470, description="The pods' own port.")


class Kubernetes(Input):
    url: _Url | None = Field(None, description="By default, the cluster that the worker runs in.")
    ca_certificate: _Long | None = Field(None, description="The cluster's CA certificate.")
    namespace: Slug = Field("gardu", description="The namespace for pods.")
    gpu_resource: Name = Field("nvidia.com/gpu", description="The resource name of a GPU.")
    cpus_per_gpu: PositiveCount | None = Field(None, description="CPUs to request for each GPU.")
    memory_gib_per_gpu: PositiveCount | None = Field(None, description="Memory for each GPU.")
    disk_gib_per_gpu: PositiveCount | None = Field(None, description="Scratch disk for each GPU.")
    node_selector: dict[Note, Note] = Field({}, description="Labels that a node must have.")
    extra_resources: dict[Note, Note] = Field({}, description="More for each pod, such as RDMA.")
    runtime_class: Name | None = Field(None, description="The pods' RuntimeClass.")
    host_network: bool = Field(False, description="Run pods on the host's network.")
    server_pods: ServerPods | None = Field(
        None, description="The pods behind server_url, if they are in this cluster."
    )
    dns_servers: Annotated[list[_Address], Field(max_length=16), BeforeValidator(listed)] = Field(
        [], description="The addresses of the pods' DNS servers, if they are not kube-dns's pods."
    )
    pull_secrets: _Notes = Field([], description="Kubernetes secrets for pulling images.")
    shared_claim: Name | None = Field(None, description="A volume claim that all pods can mount.")
    gang_timeout: Period = Field(60, description="How long a job's pods may take to be placed.")
    customer_images: bool = Field(False, description="Let jobs name their own images.")


class Slurm(Input):
    gardu: Note = Field("gardu", description="The program, as the compute nodes find it.")
    gres: Name = Field("gpu", description="Slurm's name for the GPUs, such as gpu:h100.")
    options: _Notes = Field([], description="For sbatch, such as --partition=gpu.")
    setup: _Long = Field("", description="Shell lines that run before the agents start.")
    login: SshHost | None = Field(None, description="Where Slurm's commands are, if not here.")
    spare_time: Seconds | None = Field(
        None, description="Added to a job's max_runtime for --time. By default, 9 hours."
    )


class PoolSpec(Input):
    name: Annotated[Slug, Field(max_length=30)] = Field(description="The pool's name.")
    provider: Annotated[ProviderName, AnyCase] = Field(description="How its nodes are started.")
    gpu_type: Slug = Field(description="The type of its GPUs.")
    gpus_per_node: Annotated[Count, Field(ge=1, le=1024)] = Field(description="GPUs on each node.")
    region: Slug | None = Field(None, description="By default, `GARDU_REGION`.")
    fabric: Slug | None = Field(None, description="By default, the pool is a fabric of its own.")
    min_nodes: Count = Field(0, description="Nodes to keep even when idle.")
    max_nodes: Annotated[Count, Field(le=4096)] | None = Field(
        None, description="The most nodes. By default, all the listed hosts."
    )
    idle_timeout: Seconds = Field(600, description="Give a node back once it is idle this long.")
    boot_timeout: Period | None = Field(
        None, description="The time allowed to join; 15m, or 1d on Slurm."
    )
    runtime: Annotated[RuntimeName, AnyCase] | None = Field(
        None, description="How jobs are isolated. By default, container."
    )
    image: Image | None = Field(None, description="The image for jobs that name none.")
    exclusive: bool = Field(False, description="Run only jobs that take whole nodes.")
    power_budget_watts: PositiveCount | None = Field(
        None, description="The most power its GPUs may draw."
    )
    gpu_watts: PositiveCount | None = Field(None, description="The power that one busy GPU draws.")
    shared_dir: _Path | None = Field(None, description="A folder that all its nodes share.")
    cache_dir: _Path | None = Field(None, description="A cache folder on each node's own disk.")
    cache_gb: PositiveCount | None = Field(None, description="The size of each node's cache.")
    scratch_gb: PositiveCount | None = Field(
        None, description="The disk that a node's jobs share by their GPUs."
    )
    expose: Annotated[list[_Path], BeforeValidator(listed)] = Field(
        [], description="Folders of a node that its jobs may read."
    )
    allowed_destinations: Destinations = Field(
        [], description="Private places that its jobs may reach: ranges, or hosts with a port."
    )
    server_url: _Url | None = Field(None, description="Where the nodes reach the API.")
    ssh: Ssh | None = Field(None, description="The keys of this provider.")
    kubernetes: Kubernetes | None = Field(None, description="The keys of this provider.")
    slurm: Slurm | None = Field(None, description="The keys of this provider.")
    ec2: Ec2 | None = Field(None, description="The keys of this provider.")
    command: Command | None = Field(None, description="The keys of this provider.")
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
        given = without_nulls(given, cls)
        if not isinstance(given, dict):
            return given
        provider = fold_case(given.get("provider"))
        return {provider: {}} | given if provider in _BLOCKS else given

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        hosts = self.host_names
        if len(set(hosts)) < len(hosts):
            raise FieldError(self.provider, Message("spec.host_twice"))
        for name in hosts:
            if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
                raise FieldError(self.provider, Message("spec.host_needs_name", name=name))
        if self.provider == "manual" and (self.min_nodes or self.max_nodes is not None):
            raise FieldError("max_nodes", Message("spec.manual_pool_size"))
        if self.max_nodes is None and not hosts and self.provider != "manual":
            raise FieldError("max_nodes", Message("spec.required"))
        if hosts and (self.max_nodes or 0) > len(hosts):
            raise FieldError("max_nodes", Message("spec.more_than_hosts", count=len(hosts)))
        if self.min_nodes > (len(hosts) if self.max_nodes is None else self.max_nodes):
            raise FieldError("min_nodes", Message("spec.more_than_max_nodes"))
        if self.power_budget_watts and not self.gpu_watts:
            raise FieldError("gpu_watts", Message("spec.gpu_watts_required"))
        return self

    @model_validator(mode="after")
    def _suits_its_provider(self) -> Self:
        for block in _BLOCKS:
            if block != self.provider and getattr(self, block):
                raise FieldError(block, Message("spec.not_for_provider", provider=self.provider))
        unused = {
            "kubernetes": ("min_nodes", "fabric", "runtime", "shared_dir", "scratch_gb", "expose"),
            "slurm": ("min_nodes", "fabric", "runtime", "image", "scratch_gb"),
            "manual": ("runtime", "shared_dir", "cache_dir", "cache_gb", "scratch_gb", "expose"),
        }
        for key in unused.get(self.provider, ()):
            if getattr(self, key):
                raise FieldError(key, Message("spec.not_for_provider", provider=self.provider))
        if self.kubernetes and not self.image:
            raise FieldError("image", Message("spec.pool_image_required"))
        if self.image and self.runtime not in (None, "container"):
            raise FieldError("image", Message("spec.image_needs_container"))
        for key in self.credentials or ():
            if key not in (known := _CREDENTIALS.get(self.provider, (key,))):
                if known:
                    problem = Message(
                        "spec.unknown_credential", provider=self.provider, key=key, keys=known
                    )
                else:
                    problem = Message("spec.no_credentials", provider=self.provider, key=key)
                raise FieldError("credentials", problem)
        return self
