"""The metering service: the loops that charge for use, and the periodic accounting."""

from collections.abc import Iterator
from contextlib import contextmanager

from gardu_server.billing import account_status, credits
from gardu_server.core import bus
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform
from gardu_server.finance.invoicing import sales, statements
from gardu_server.fleet import capacity
from gardu_server.jobs.reporting.metering import meter_due
from gardu_server.serving.tokens import collect_due
from gardu_server.storage.volumes.billing import charge_due


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    with (
        running_loop(platform, bus.METERING, lambda: meter_due(platform), period_seconds=1),
        running_loop(platform, "storage bill", lambda: charge_due(platform), period_seconds=5),
        running_loop(platform, "token bill", lambda: collect_due(platform), period_seconds=2),
        running_loop(platform, "accounts", lambda: keep_accounts(platform), period_seconds=5),
    ):
        yield


def keep_accounts(platform: Platform) -> None:
    """Do what the passing of time has made due."""
    for task in (
        credits.expire_due,
        account_status.warn_of_low_balances,
        statements.close_due,
        sales.remind_due,
        capacity.record,
    ):
        with suppress_and_log(task.__name__):
            task(platform)
