"""What a node does about a job's network before the job starts."""

import asyncio
from types import SimpleNamespace

import pytest

from gardu.protocol.agent import Peer
from gardu_agent.attempts import preparation
from gardu_agent.errors import NodeError
from gardu_agent.network import gang
from gardu_agent.runtimes.sandbox import SandboxRuntime


def test_a_node_that_has_lost_its_private_networks_refuses_before_anything_runs():
    context = SimpleNamespace(
        node=SimpleNamespace(has=lambda protection: False, runtime=SandboxRuntime()),
        assignment=SimpleNamespace(has_private_network=True, nodes=1),
        workspace=None,
    )
    with pytest.raises(NodeError, match="no longer give the job a private network"):
        asyncio.run(preparation.prepare(context, workload=None))


@pytest.mark.parametrize("has_started", [True, False])
def test_a_silent_peer_is_unreachable_unless_its_command_has_run(monkeypatch, has_started):
    async def silence(*_):
        return False

    monkeypatch.setattr(gang, "_answers", silence)
    monkeypatch.setattr(gang, "PEER_SECONDS", 0)
    peer = Peer(address="127.0.0.1", has_joined=True, has_started=has_started)
    assert asyncio.run(gang.reaches(None, 1, lambda: peer, lambda: False)) == has_started
