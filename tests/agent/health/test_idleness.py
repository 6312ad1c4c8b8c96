"""What counts as use of a dev machine."""

import pytest

from gardu_agent.health.activity import Counters
from gardu_agent.health.idleness import Use, was_used

# In a minute, an editor polls and sends heartbeats.
EDITOR = Counters(cpu_seconds=2, io_bytes=50_000, queued_seconds=1)
OPEN_ALL_NIGHT = Use(at=60, processes={"editor": EDITOR}, traffic_bytes=4000)


def beside_the_editor(**counters):
    return {"processes": {"editor": EDITOR, "other": Counters(**counters)}}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        pytest.param({}, False, id="open-editor"),
        pytest.param({"processes": {}}, False, id="closed-editor"),
        pytest.param({"typed_at_ns": 1}, True, id="one-key"),
        pytest.param({"connections": 1}, True, id="new-session"),
        pytest.param({"traffic_bytes": 16_000}, True, id="traffic"),
        pytest.param({"busy_gpu_readings": 1}, True, id="gpu"),
        pytest.param(beside_the_editor(cpu_seconds=5), True, id="computes"),
        pytest.param(beside_the_editor(queued_seconds=31), True, id="starved"),
        pytest.param(beside_the_editor(io_bytes=6_000_000), True, id="downloads"),
    ],
)
def test_an_open_editor_is_no_use_and_any_work_is(more, expected):
    assert was_used(Use(at=0, processes={}), OPEN_ALL_NIGHT._replace(**more)) == expected
