"""The statements of a short job's life, which limit how many jobs a second the server takes."""

import pytest
from sqlalchemy import event

from gardu.protocol.agent import Phase, Report
from gardu_server.jobs.scheduling.service import schedule


def statements_of(world, work, *arguments):
    found, engine = [], world.platform.engines.writer

    def note(connection, cursor, statement, *_):
        if not statement.startswith("BEGIN"):  # Only SQLite needs it.
            found.append(statement)

    event.listen(engine, "before_cursor_execute", note)
    work(*arguments)
    event.remove(engine, "before_cursor_execute", note)
    return found


def test_a_submit_takes_eight_statements(world):
    assert len(statements_of(world, world.customer().submit)) <= 8


@pytest.mark.parametrize("lacks", [[], ["network"]], ids=["private-network", "host-network"])
def test_jobs_are_placed_together_and_each_adds_four_statements_as_they_end(new_world, lacks):
    world = new_world(nodes=1)
    customer, [node] = world.customer(), world.nodes
    node.lack(lacks)
    node.connect()

    def count(jobs):
        job_ids = [customer.submit() for _ in range(jobs)]
        placing = statements_of(world, schedule, world.platform)
        world.settle()
        world.run_for(1)
        reports = [node.process_of(job_id).report for job_id in job_ids]
        for report in reports:
            report.phase, report.succeeded = Phase.DONE, True
        ending = statements_of(world, node.link.receive, Report(attempts=reports))
        assert {customer.job(job_id).state for job_id in job_ids} == {"succeeded"}
        return len(placing), len(ending)

    count(1)  # An organisation's first job also makes its row of recent use.
    (placing_two, ending_two), (placing_eight, ending_eight) = count(2), count(8)
    assert placing_eight == placing_two
    assert ending_eight - ending_two <= 6 * 4
