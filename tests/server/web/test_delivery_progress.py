"""A delivery's progress, from a node's report to the CLI and the job's page."""

import threading

from gardu.cli import jobs, run
from gardu.protocol.agent import DeliveryProgress, Phase
from tests.support.recovery import on_sqlite


@on_sqlite
def test_the_page_and_the_commands_show_how_much_is_saved(
    world, customer, browser, monkeypatch, capsys
):
    job_id = customer.start()
    report = world.nodes[0].process_of(job_id).report
    report.phase, report.succeeded = Phase.EXITED, True
    report.delivery = DeliveryProgress(
        files=10_000, size_bytes=4096, done_files=20, done_bytes=1024
    )
    world.run_for(2)
    saved = "20 of 10,000 files, 1 KiB of 4 KiB"
    page = browser.get(f"/jobs/{job_id}").text
    assert "its files are being saved" in page
    assert "20 of 10 000 files" in " ".join(page.split())

    monkeypatch.setattr(jobs, "connect", lambda: customer.client)
    jobs.ps()
    assert "delivering (20 of 10,000 files)" in capsys.readouterr().out
    jobs.show_job(job_id)
    assert saved in capsys.readouterr().out

    told, has_told = [], threading.Event()
    monkeypatch.setattr(run, "_DELIVERY_POLL_SECONDS", 0.01)
    monkeypatch.setattr(run, "tell", lambda text: (told.append(text), has_told.set()))
    with run._reporting_delivery(customer.client, job_id):
        assert has_told.wait(30)
    assert told == [f"The command has ended. Saved {saved}."]
