"""Whether a delivery's files leave room on the node's disk for the next job."""

import os
import shutil
from types import SimpleNamespace

import pytest

from gardu.protocol.agent import Phase
from gardu_agent.health import pressure
from gardu_agent.storage.scratch_disk import ScratchDisk

MIB = 2**20


@pytest.mark.parametrize(
    ("delivering_mib", "running_mib", "free_mib", "expected"),
    [
        pytest.param(4, 0, 99, True, id="the-next-job-would-lack-room"),
        pytest.param(4, 0, 100, False, id="every-share-still-fits"),
        pytest.param(4, 2, 99, False, id="a-running-job-has-written-part-of-its-share"),
        pytest.param(0, 0, 10, False, id="the-delivery-is-not-the-cause"),
    ],
)
def test_a_delivery_crowds_the_disk_only_if_the_jobs_shares_no_longer_fit(
    tmp_path, monkeypatch, delivering_mib, running_mib, free_mib, expected
):
    attempts = []
    for phase, size_mib in ((Phase.EXITED, delivering_mib), (Phase.RUNNING, running_mib)):
        disk = ScratchDisk(tmp_path / phase.name)
        disk.image.parent.mkdir()
        disk.image.write_bytes(os.urandom(size_mib * MIB))
        attempts.append(SimpleNamespace(phase=phase, workspace=SimpleNamespace(disk=disk)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * MIB))
    node = SimpleNamespace(data_dir=tmp_path, scratch=SimpleNamespace(total_bytes=100 * MIB))
    assert pressure.is_crowded_by_deliveries(node, attempts) is expected
