"""The worker process: Celery, the scheduler, the reconciler, notifications and transfers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from gardu_agent.network import site
from gardu_server.core import bus, outbox
from gardu_server.core.loop import running_loop
from gardu_server.core.platform import Platform
from gardu_server.core.recovery import timelines
from gardu_server.finance import emails
from gardu_server.finance.payments import checkout
from gardu_server.fleet import outbound, scaling
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import idempotency
from gardu_server.identity.login import sign_in
from gardu_server.jobs import cleanup
from gardu_server.jobs.reservations import service as reservations
from gardu_server.jobs.schedules import firing
from gardu_server.jobs.scheduling import service as scheduler
from gardu_server.notifications import webhook_sender
from gardu_server.ops import org_data
from gardu_server.serving import stored_files, traffic
from gardu_server.serving.controller import Controller
from gardu_server.storage import blobs, unused_blobs
from gardu_server.storage.transfers import runner
from gardu_server.storage.transfers import service as transfers
from gardu_server.storage.volumes import expiry
from gardu_worker.celery_app import running_worker


def reconcile(platform: Platform) -> None:
    """Repair what a lost message or a dead process has left undone, and do what time makes due."""
    with platform.write() as tx:
        outbox.resend_overdue(tx)
        idempotency.delete_expired(tx)
        booked_from = reservations.booked_from(tx)
    scaling.resize(platform, booked_from)
    telemetry.downsample(platform)


def clean_up(platform: Platform) -> float | None:
    """In a loop of its own, since a store can be slow."""
    blobs.remove_stale_drafts(platform.settings)
    with platform.write() as tx:
        traffic.forget_old(tx)
        webhook_sender.forget_old(tx)
        transfers.forget_old(tx)
        sign_in.delete_expired(tx)
    org_data.finish_erasures(platform)
    if not timelines.is_in_charge(platform):
        return None  # The original may share the store, and still need these files.
    cleanup.expire_checkpoints(platform, stored_files.serves_checkpoints)
    steps = (
        expiry.delete_expired,
        unused_blobs.delete_expired,
        cleanup.archive_logs,
        cleanup.delete_logs,
    )
    have_more = [step(platform) for step in steps]
    return 0 if any(have_more) else None


def if_in_charge(platform: Platform, step: Callable[[Platform], float | None]) -> float | None:
    """For a loop that speaks to customers or banks, which a copy must not do as well."""
    return step(platform) if timelines.is_in_charge(platform) else None


@contextmanager
def running(platform: Platform) -> Iterator[None]:
    poll_top_ups = partial(if_in_charge, platform, checkout.poll_due)
    send_mail = partial(if_in_charge, platform, emails.send_due)
    with (
        running_worker(platform),
        running_loop(platform, bus.RECONCILER, partial(reconcile, platform), period_seconds=1),
        running_loop(platform, "storage", partial(clean_up, platform), period_seconds=10),
        running_loop(platform, "schedules", partial(firing.fire_due, platform), period_seconds=5),
        running_loop(platform, "top-ups", poll_top_ups, period_seconds=5),
        running_loop(platform, bus.MAIL, send_mail, period_seconds=5),
        webhook_sender.Sender(platform).running(),
        runner.Runner(platform, outbound.settings_of, site.interfaces).running(),
        scheduler.running(platform),
        Controller(platform).running(),
    ):
        yield
