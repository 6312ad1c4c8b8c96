"""What a provider has to do."""

from typing import Any, Protocol, runtime_checkable

from gardu.messages import Message, verbatim
from gardu.protocol.agent import CPU_TYPE, OutboundPolicy
from gardu_server.fleet.pool_networks import Verdict
from gardu_server.fleet.provisioning import PROVISION_FAILED, Machine, PodTimes, ProviderRequest

# Added to the `memory` that a job asks for, where its agent is inside the same limit.
AGENT_MEMORY_MIB = 256


class ProviderError(Exception):
    """The provider could not be reached, or refused."""


class StartFailed(ProviderError):
    """The machine is certain not to come up."""

    def __init__(self, message: Message, code: str = PROVISION_FAILED) -> None:
        super().__init__(message)
        self.code = code


class Provider(Protocol):
    """Each method is idempotent and has a timeout: a task may come twice, or die halfway."""

    def create(self, request: ProviderRequest) -> None:
        """Make sure that the machine exists and is starting its agents. It does not wait."""

    def check(self, request: ProviderRequest) -> bool:
        """Raise `StartFailed` if it has failed. Return whether it is still queued for capacity."""

    def destroy(self, machine: Machine) -> None:
        """Make sure that the machine is gone, or going."""

    def machines(self) -> list[Machine]:
        """Those that exist and may be Gardu's. The sweep decides which are."""


@runtime_checkable
class Eraser(Protocol):
    """A provider whose agents cannot reach the files of other organisations than their job's."""

    def erase(self, org_id: str, job_ids: list[str], host: str) -> bool:
        """From that host's cache, or with none from the shared storage. Return whether it is done.

        It does not wait, and is asked again until it is.
        """

    def delete_folder(self, org_id: str, subject_id: str) -> bool:
        """A volume or a job's checkpoints, from the shared storage. Asked in the same way."""


class PodProvider(Provider, Protocol):
    """What Kubernetes does besides."""

    def check_network(self, check_id: str) -> Verdict | None:
        """None while its pods are at work. They are a machine with that id, for `destroy`."""

    def set_outbound(self, policies: dict[str, OutboundPolicy]) -> None:
        """Of running machines, by their ids."""

    def pod_times(self, machine: Machine) -> list[PodTimes]:
        """Of those of its pods that exist."""


def agent_options(spec: dict[str, Any], gpus: int, runtime: str) -> list[str]:
    """For `gardu agent` on a node of the pool, apart from its name, folder and token."""
    is_cpu = spec["gpu_type"] == CPU_TYPE
    options = [f"--url={spec['server_url']}", f"--runtime={runtime}"]
    options.append(f"--slots={gpus}" if is_cpu else f"--gpu-type={spec['gpu_type']}")
    given = (key for key in ("shared_dir", "cache_dir", "cache_gb", "scratch_gb") if key in spec)
    options += [f"--{key.replace('_', '-')}={spec[key]}" for key in given]
    return options + [f"--expose={folder}" for folder in spec["expose"]]


def output_tail(text: str) -> Message:
    tail = " ".join(text.split())[-600:]
    return verbatim(tail) if tail else Message("fleet.no_output")
