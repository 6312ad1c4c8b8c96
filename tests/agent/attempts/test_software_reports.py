"""A job chooses the names of its packages, and so the size of its report."""

import asyncio
import json
from functools import partial
from types import SimpleNamespace

from gardu.protocol.agent import MOST_PACKAGES, AttemptReport, Condition, Phase, Software
from gardu_agent.connection.reporter import Reporter


def test_the_longest_reports_of_several_jobs_stay_below_what_the_server_takes():
    most = {f"{number:0100}": "1" * 100 for number in range(MOST_PACKAGES)}
    fields = {"software": Software(inherited=most, installed=most), "pinned_packages": most}
    attempts, sent = [], []
    for name in "ab":
        report = partial(AttemptReport, attempt_id=name, phase=Phase.RUNNING, **fields)
        metrics = SimpleNamespace(latest=None)
        attempts.append(SimpleNamespace(id=name, report=report, metrics=metrics))

    async def send(text):
        sent.append(text)

    reporter = Reporter(send, SimpleNamespace(condition=Condition(), take_samples=lambda _: []))
    asyncio.run(reporter.send_updates(attempts, heartbeat_seconds=3600, leaving=False))
    assert max(map(len, sent)) < 4 * 2**20
    reports = [report for text in sent for report in json.loads(text)["attempts"]]
    assert [(one["attempt_id"], one["pinned_packages"]) for one in reports] == [
        ("a", most),
        ("b", most),
    ]
