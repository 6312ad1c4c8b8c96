"""The alert at 100%, which a hard stop must send although it leaves some money unspent."""

import pytest
from sqlalchemy import select

from gardu_server.finance import emails
from gardu_server.notifications.models import Mail
from tests.support.money import run
from tests.support.recovery import on_sqlite


def alerted(world):
    query = select(Mail.data).filter_by(type="budget.alert").order_by(Mail.id)
    return [data["percent"] for data in world.read(lambda tx: tx.scalars(query).all())]


@pytest.mark.parametrize(
    ("hard_stop", "command"), [(False, "x"), (True, "x"), (True, "polite")], ids=str
)
@on_sqlite
def test_a_job_that_uses_a_budget_up_sends_each_alert_once(new_world, capsys, hard_stop, command):
    world = new_world(hold_seconds=20)
    customer = world.customer()
    customer.billing.create_budget(5000, hard_stop=hard_stop)
    job_id = customer.start(command=command)
    world.run_for(280, 7)
    assert (customer.reason(job_id) == "budget_exceeded") == hard_stop
    assert alerted(world) == [50, 80, 100]
    emails.send_due(world.platform)
    printed = capsys.readouterr().err
    assert ("terpakai 100%" in printed, "dihentikan atau ditolak" in printed) == (True, hard_stop)


@pytest.mark.parametrize(
    ("seconds", "percents", "expected"),
    [
        pytest.param(150, [100], [], id="room-for-a-smaller-job"),
        pytest.param(700, [100], [], id="room-for-another"),
        pytest.param(6800, [100], [100], id="used-up"),
        pytest.param(6800, [50], [50], id="not-asked-for"),
    ],
)
def test_a_budget_that_can_start_no_more_jobs_is_used_up(world, seconds, percents, expected):
    customer = world.customer()
    amount_idr = 14_000 if seconds == 150 else 148_000  # A job holds Rp12.950.
    customer.billing.create_budget(amount_idr, alert_percents=percents, hard_stop=True)
    run(customer, seconds)
    assert [job.state for job in customer.client.jobs()] == ["succeeded"]
    assert alerted(world) == expected
