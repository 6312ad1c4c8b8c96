import json
from types import SimpleNamespace

from gardu.protocol import MAX_CURVE_POINTS
from gardu_agent.progress import ProgressFile
from gardu_server.jobs import curves


def test_a_curve_stays_small_and_spans_the_whole_run(tmp_path):
    progress = ProgressFile(path := tmp_path / "progress.jsonl")
    for first in range(0, 5000, 500):
        with path.open("a") as file:
            lines = ({"step": step, "loss": 1 / (step + 1)} for step in range(first, first + 500))
            file.writelines(f"{json.dumps(line)}\n" for line in lines)
            file.write(f'{{"step": {10**400}, "loss": 1}}\n{{"step": -1, "loss": NaN}}\n')
        progress.refresh(0)
    assert len(progress.curve) <= MAX_CURVE_POINTS
    assert progress.curve == [(step, 1 / (step + 1), None) for step in range(0, 5000, 64)]

    seat = SimpleNamespace(curve=[])
    for curve in progress.curve, [(4000, 7, None)]:  # The agent has restarted.
        curves.take(seat, curve)
    assert [point[0] for point in seat.curve] == [*range(0, 4000, 64), 4000]
