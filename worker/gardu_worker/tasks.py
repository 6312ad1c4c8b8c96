"""What the worker does. Each task takes an id, reads the row afresh, and is safe to repeat."""

from collections.abc import Callable

from gardu_server.core import outbox
from gardu_server.core.platform import Platform
from gardu_server.jobs.launching import launch
from gardu_worker import provisioner


def launch_attempt(platform: Platform, attempt_id: str) -> None:
    with platform.write() as tx:
        launch.launch(tx, attempt_id)


TASKS: dict[str, Callable[[Platform, str], None]] = {
    outbox.LAUNCH_ATTEMPT: launch_attempt,
    outbox.ADVANCE_ALLOCATION: provisioner.advance_allocation,
    outbox.SWEEP_POOL: provisioner.sweep,
    outbox.CHECK_NETWORK: provisioner.check_network,
}
