"""A loss that is not finite, from the progress file to the API, the CLI and the job's page."""

import pytest

from gardu.cli.views import describe_progress
from gardu.protocol.agent import AttemptReport, Metrics
from gardu_agent.attempts.metrics.collector import Collector
from gardu_agent.attempts.progress import ProgressFile
from gardu_agent.storage.workspace import Workspace
from gardu_server.web import charts
from tests.support.dashboard import operators_link, signed_in
from tests.support.recovery import on_sqlite


@on_sqlite
def test_the_last_loss_is_shown_as_it_is(world, tmp_path):
    customer = world.customer()
    browser, job_id = signed_in(world, operators_link(world, customer)), customer.start()
    node = next(node for node in world.nodes if node.process_of(job_id))
    (tmp_path / "work").mkdir()
    process, workspace = node.process_of(job_id), Workspace(tmp_path)
    progress = ProgressFile(path := workspace.progress_file)
    collector = Collector(process.report.attempt_id, workspace, None)
    captions = {"2.5": "2.5", "null": "–", "3e38": "3e+38", "Infinity": "∞", "NaN": "NaN"}
    for step, (loss, caption) in enumerate(captions.items(), 1):
        with path.open("a") as file:
            file.write(f'{{"step": {step}, "loss": {loss}}}\n')
        progress.refresh(0)
        collector.read()
        node.link.receive(Metrics.model_validate_json(collector.latest.model_dump_json()))
        process.report.progress = progress.latest
        process.report = AttemptReport.model_validate_json(process.report.model_dump_json())
        node.sync()
        assert f"Loss {caption} " in browser.get(f"/jobs/{job_id}").text
    curve = customer.http.get(f"/v1/jobs/{job_id}/curve").json()["items"]
    assert [(point["loss"], point["non_finite_loss"]) for point in curve] == [
        *[(2.5, None), (3e38, None), (None, "Infinity"), (None, "NaN")]
    ]
    assert describe_progress(customer.client.job(job_id)) == '{"step": 5, "loss": "NaN"}'


@pytest.mark.parametrize(
    ("losses", "path"),
    [
        (["1", "0", "nan", "1", "0"], "M0.0 0.0L250.0 200.0M750.0 0.0L1000.0 200.0"),
        (["nan", "-inf"], ""),
    ],
)
def test_the_line_breaks_where_the_loss_is_not_finite(losses, path):
    chart = charts.lines({"loss": list(enumerate(map(float, losses)))}, str, str)
    assert chart.paths == {"loss": path}
