"""Carries out the fleet's orders through providers, outside any transaction and under a lease."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from gardu_server.core import vault
from gardu_server.core.leases import Lease
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.fleet import allocations, pending_erasures, pools, provisioning, scaling
from gardu_server.fleet.provisioning import Order
from gardu_server.jobs import repairs
from gardu_server.ops import erasure
from gardu_server.ops.backup import recovery
from gardu_worker import ownership, providers
from gardu_worker.providers.base import Eraser, Provider, ProviderError, WontStart

log = structlog.get_logger()

THREADS = 32  # Of the worker's. The rest are kept for launching jobs.
_LEASE_SECONDS = 10
_threads = threading.Semaphore(THREADS)


def tend(platform: Platform, allocation_id: str) -> None:
    """Take an allocation as far as it will go now. The outbox asks again until it is settled."""
    with platform.read() as tx:
        pool = provisioning.pool_of(tx, allocation_id)
    if pool and not _may_manage(platform, pool):
        return
    with _held(platform, f"allocation:{allocation_id}") as lease:
        done = set()
        while lease:
            with platform.write() as tx:
                order = provisioning.next_order(tx, allocation_id) if lease.take(tx) else None
            if order is None or order.step in done:
                return
            done.add(order.step)
            _carry_out(platform, lease, order)


def sweep(platform: Platform, name: str) -> None:
    """End what this installation made and has lost track of."""
    if not _may_manage(platform, name):
        return
    with _held(platform, f"sweep:{name}") as lease:
        if not lease:
            return
        errors, machines = [], []
        try:
            with _provider(platform, name) as provider:
                machines = provider.machines() if provider else []
        except ProviderError as error:
            errors.append(error)
        # Read second: a row is written before its machine is made, so no new one looks stray.
        with platform.read() as tx:
            strays = allocations.strays_among(tx, [machine.id for machine in machines])
        if strays and name != pools.LOCAL:
            # A database that has been rolled back this moment would take good machines for strays.
            recovery.check(platform, is_thorough=False)
            if not _may_manage(platform, name):
                return
        for machine in (machine for machine in machines if machine.id in strays):
            log.warning("ending a stray machine", pool=name, machine=machine.id)
            try:
                with _provider(platform, name) as provider:
                    if provider:
                        provider.destroy(machine)
            except ProviderError as error:
                errors.append(error)
        errors += _erase_leftovers(platform, name)
        with platform.write() as tx:
            if errors:
                pools.note_error(tx, name, f"the sweep failed: {errors[0]}")
            scaling.note_swept(tx, name, is_clean=not errors)


def _erase_leftovers(platform: Platform, pool: str) -> list[ProviderError]:
    errors = []
    with platform.read() as tx:
        due = pending_erasures.due(tx, pool)
        job_ids = {one.org_id: erasure.started_job_ids(tx, one.org_id) for one in due}
    for one in due:
        is_done = False
        try:
            with _provider(platform, pool) as provider:
                if isinstance(provider, Eraser):
                    is_done = provider.erase(one.org_id, job_ids[one.org_id], one.host)
        except ProviderError as error:
            errors.append(error)
        with platform.write() as tx:
            if is_done:
                pending_erasures.forget(tx, one)
            elif pending_erasures.is_hopeless(tx, one):
                log.warning("a host's cache was never erased", host=one.host, org_id=one.org_id)
                pending_erasures.forget(tx, one)
    return errors


def _may_manage(platform: Platform, pool: str) -> bool:
    """If not, the task stays in the outbox for after the take-over."""
    if ownership.may_manage(platform, pool):
        return True
    with platform.write() as tx:
        pools.note_error(tx, pool, ownership.REASON)
    return False


def _carry_out(platform: Platform, lease: Lease, order: Order) -> None:
    if order.step == "destroy":
        repairs.leave_unfit_nodes(platform)  # While the rows still say why.
    is_queued, error = False, None
    try:
        with _provider(platform, order.pool) as provider:
            if provider and order.step == "create":
                provider.create(order)
            elif provider and order.step == "check":
                is_queued = provider.check(order)
            elif provider:
                provider.destroy(order.machine)
    except ProviderError as raised:
        error = raised
        log.warning("a provider failed", pool=order.pool, step=order.step, error=str(error))
    with platform.write() as tx:
        if lease.take(tx):
            _record(tx, order, is_queued, error)


def _record(tx: Tx, order: Order, is_queued: bool, error: ProviderError | None) -> None:
    allocation_id = order.machine.id
    # A machine that has worked is not given up for one failed request.
    is_refused = order.step == "create" and not order.has_been_up
    if error and (is_refused or isinstance(error, WontStart)):
        code = error.code if isinstance(error, WontStart) else provisioning.PROVISION_FAILED
        provisioning.note_failure(tx, allocation_id, code, str(error))
    elif error:  # It is tried again until its deadline.
        pools.note_error(tx, order.pool, f"{order.names[0]}: {error}")
    elif order.step == "create":
        provisioning.note_created(tx, allocation_id)
    elif order.step == "check":
        provisioning.note_waiting(tx, allocation_id, is_queued)
    else:
        provisioning.note_destroyed(tx, allocation_id)


@contextmanager
def _provider(platform: Platform, name: str) -> Iterator[Provider | None]:
    """Whatever goes wrong with it comes out as a `ProviderError` with no credential in it."""
    try:
        with platform.read() as tx:
            setup = pools.setup_of(tx, name)
    except vault.Locked as error:
        raise ProviderError(error.detail) from None
    try:
        yield providers.build(setup, platform.settings) if setup else None
    except ProviderError as error:
        message = str(error)
        for line in "\n".join(setup.credentials.values() if setup else ()).splitlines():
            message = message.replace(line.strip(), "***") if line.strip() else message
        error.args = (message,)
        raise


@contextmanager
def _held(platform: Platform, name: str) -> Iterator[Lease | None]:
    """Renewed while its holder lives, so that slow work keeps it and a dead worker's soon ends."""
    if not _threads.acquire(blocking=False):
        yield None
        return
    lease, is_done = Lease(name, _LEASE_SECONDS), threading.Event()

    def renew() -> None:
        while not is_done.wait(_LEASE_SECONDS / 3):
            with suppress_and_log("lease"), platform.write() as tx:
                lease.take(tx)

    try:
        with platform.write() as tx:
            is_held = lease.take(tx)
        if not is_held:
            yield None
            return
        renewal = threading.Thread(target=renew, daemon=True)
        renewal.start()
        try:
            yield lease
        finally:
            is_done.set()
            renewal.join()
            with platform.write() as tx:
                lease.release(tx)
    finally:
        _threads.release()
