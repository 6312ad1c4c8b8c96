"""Whether a delivery's files leave room on the node's disk for the next job."""

import asyncio
import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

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


def test_a_full_disk_stops_a_job_with_no_gpu_before_a_larger_one_with(tmp_path, monkeypatch):
    training, borrower = Mock(), Mock()
    for attempt, devices, size_mib in (training, [0], 50), (borrower, [], 5):
        attempt.assignment.devices, attempt.workspace.disk.allocated_bytes = devices, size_mib * MIB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0, total=100 * MIB))
    monkeypatch.setattr(pressure, "_written_bytes", lambda *_: 0)
    node = Mock(data_dir=tmp_path, **{"undelivered.size_bytes.return_value": 0})
    asyncio.run(pressure._check_disk(node, tmp_path, [training, borrower], []))
    assert (training.stop.called, borrower.stop.called) == (False, True)
