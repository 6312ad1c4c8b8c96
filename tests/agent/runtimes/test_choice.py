import shutil

import pytest

from gardu_agent import protections, runtimes
from gardu_agent.limits import sandbox_cgroups, scratch
from gardu_agent.runtimes.sandbox import SandboxRuntime
from gardu_agent.supervisor.client import Launch


def test_with_no_isolating_runtime_each_reason_is_given(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(runtimes.Unusable, match="use --runtime process") as refusal:
        runtimes.choose(None)
    assert str(refusal.value.reason) == (
        "neither Docker nor Podman is installed, and bubblewrap is not installed"
    )


def test_a_probe_that_cannot_start_is_a_missing_protection_with_its_cause(monkeypatch, tmp_path):
    refusal = Launch(["/bin/sh", "-c", "echo not permitted; exit 1"], {})
    monkeypatch.setattr(SandboxRuntime, "launch_init", lambda *_: refusal)
    monkeypatch.setattr(sandbox_cgroups, "create", lambda *_: {})
    monkeypatch.setattr(scratch, "find_missing", lambda _: [])
    missing = protections.find_missing(SandboxRuntime(), tmp_path)
    assert {lack.protection: str(lack.reason) for lack in missing} == dict.fromkeys(
        ["network", "gang_network", "cpu", "memory", "processes"],
        "sandbox cannot run a job (not permitted)",
    )
