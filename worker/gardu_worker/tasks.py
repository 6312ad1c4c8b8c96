"""What the worker does. Each task takes an id, reads the row afresh, and is safe to repeat."""

from collections.abc import Callable
from functools import partial

from gardu_server.core import outbox
from gardu_server.core.leases import Lease
from gardu_server.core.platform import Platform
from gardu_server.fleet import pools
from gardu_server.jobs import attempts
from gardu_worker.providers import PROVIDERS

_PROVIDER_LEASE_SECONDS = 10


def launch_attempt(platform: Platform, attempt_id: str) -> None:
    with platform.write() as tx:
        attempts.launch(tx, attempt_id)


def carry_out_order(task: str, platform: Platform, node_id: str) -> None:
    """Make or end a machine, outside any transaction and under a lease."""
    lease = Lease(f"node:{node_id}", _PROVIDER_LEASE_SECONDS)
    with platform.write() as tx:
        if not lease.take(tx):
            return  # The outbox sends the task again, in case the holder dies.
        order = pools.order_for(tx, node_id)
    if order:
        provider = PROVIDERS[order.provider](**order.config)
        if order.join_token:
            provider.create(order.name, order.details, order.join_token)
        else:
            provider.destroy(order.name)
    with platform.write() as tx:
        if lease.release(tx):
            outbox.finish(tx, task, node_id)


TASKS: dict[str, Callable[[Platform, str], None]] = {
    outbox.LAUNCH_ATTEMPT: launch_attempt,
    outbox.PROVISION_NODE: partial(carry_out_order, outbox.PROVISION_NODE),
    outbox.DESTROY_NODE: partial(carry_out_order, outbox.DESTROY_NODE),
}
