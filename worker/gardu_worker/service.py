"""The worker process: the Celery worker, the scheduler and the reconciler."""

from collections.abc import Iterator
from contextlib import contextmanager

from gardu_server.api import idempotency
from gardu_server.core import outbox
from gardu_server.core.loop import running_loop
from gardu_server.core.platform import Platform
from gardu_server.fleet import pools
from gardu_server.scheduling import service as scheduler
from gardu_worker.celery_app import running_worker


def reconcile(platform: Platform) -> None:
    """Repair what a lost message or a dead process has left undone."""
    with platform.write() as tx:
        outbox.resend_overdue(tx)
        pools.revive(tx)
        idempotency.forget_expired(tx)


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    with (
        running_worker(platform),
        running_loop(platform, "reconciler", lambda: reconcile(platform), period_seconds=1),
        scheduler.running(platform),
    ):
        yield
