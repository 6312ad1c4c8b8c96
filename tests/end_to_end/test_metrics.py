"""Metrics from a real job, through a real agent."""

import json
import sys

from tests.support.jobs import await_job, wait_for_file
from tests.support.stacks import Embedded

SCRIPT = """
import sys
from tensorboard.summary import Writer
writer = Writer("runs/" + sys.argv[1])
for step in map(int, sys.argv[2:]):
    writer.add_scalar("acc", step / 10, step)
writer.close()
"""


def test_metrics_show_while_it_runs_and_are_whole_after_a_restart(tmp_path):
    (tmp_path / "log.py").write_text(SCRIPT)
    log = f"{sys.executable} {tmp_path}/log.py $GARDU_ATTEMPT"
    many = json.dumps({"step": 3, "loss": 1} | {"x" * 101: 1})
    command = f"""
        if [ $GARDU_ATTEMPT = 2 ]; then
            ls runs; {log} 2 3; echo '{many}' >>$GARDU_PROGRESS_FILE; exit
        fi
        {log} 1 2 9; echo '{{"step": 1, "loss": 2}}' >>$GARDU_PROGRESS_FILE
        {wait_for_file(tmp_path / "seen")}; exit 1
    """
    (tmp_path / "stack").mkdir()
    with Embedded(tmp_path / "stack", nodes=1, slots=1) as stack:
        client = stack.customer()
        job = client.submit({"command": command, "retries": 1})

        def values():
            return {one.name: [p.value for p in one.points] for one in client.metrics(job.id)}

        first = {"acc": [0.1, 0.2, 0.9], "loss": [2]}
        await_job(client, job, lambda: values() == first, "its metrics")
        (tmp_path / "seen").touch()
        assert client.wait(job.id).state == "succeeded"
        assert values() == {"acc": [0.1, 0.2, 0.3], "loss": [2, 1]}
        lines = "".join(client.logs(job.id)).splitlines()
        assert "1" in lines  # The first attempt's folder was there again.
        assert lines[-1].startswith("[gardu] Some metrics were left out.")
