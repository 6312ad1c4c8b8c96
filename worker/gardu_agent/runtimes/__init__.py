"""A runtime decides how far a job is kept apart from its node. One file a runtime."""

from collections.abc import Sequence
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import verbatim
from gardu_agent.runtimes.base import Runtime, Unusable
from gardu_agent.runtimes.container import ContainerRuntime
from gardu_agent.runtimes.pod import PodRuntime
from gardu_agent.runtimes.process import ProcessRuntime
from gardu_agent.runtimes.sandbox import SandboxRuntime

__all__ = ["Runtime", "Unusable", "choose"]

_ISOLATING = (ContainerRuntime, SandboxRuntime)
_BY_NAME = {kind.name: kind for kind in (*_ISOLATING, ProcessRuntime, PodRuntime)}


def choose(name: str | None, exposed: Sequence[Path] = (), hidden: Sequence[Path] = ()) -> Runtime:
    """The one named, or else the first that isolates and works here. Never `process` unasked."""
    if name is not None and name not in _BY_NAME:
        raise InputError(f"--runtime: there is no '{name}'; use container, sandbox or process")
    reasons = []
    for kind in [_BY_NAME[name]] if name else _ISOLATING:
        runtime = kind(exposed, hidden)
        try:
            runtime.probe()
            return runtime
        except Unusable as error:
            if name:
                raise
            reasons.append(str(error.reason))
    advice = "see 'gardu doctor', or use --runtime process if you trust everyone who runs jobs"
    raise Unusable(verbatim(", and ".join(reasons)), verbatim(advice))  # Only a CLI shows it.
