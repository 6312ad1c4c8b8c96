"""Makes the fleet's calls to providers, outside any transaction and under a lease."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import TypeVar, cast

import structlog

from gardu.messages import Message, message_of
from gardu.protocol.agent import MountResult, MountTask, OutboundPolicy
from gardu_server.core import vault
from gardu_server.core.leases import Lease
from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.fleet import allocations, nodes, pool_networks, pools, provisioning, scaling
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_server.jobs.ending import repairs
from gardu_server.jobs.reporting import pod_times
from gardu_server.ops import org_data
from gardu_server.ops.backup import recovery
from gardu_server.storage.volumes import mounts
from gardu_worker import local_pool, providers
from gardu_worker.providers.base import Eraser, PodProvider, Provider, ProviderError, StartFailed

log = structlog.get_logger()

THREADS = 32  # Of the worker's. The rest are kept for launching jobs.
_LEASE_SECONDS = 10
_MAX_ERROR_CHARACTERS = 1000
_Answer = TypeVar("_Answer")
_threads = threading.Semaphore(THREADS)


def advance_allocation(platform: Platform, allocation_id: str) -> None:
    """Take an allocation as far as it will go now. The outbox asks again until it is settled."""
    with platform.read() as tx:
        pool = provisioning.pool_of(tx, allocation_id)
    if pool and not _may_manage(platform, pool):
        return
    with _leased(platform, f"allocation:{allocation_id}") as lease:
        done = set()
        while lease:
            with platform.write() as tx:
                request = provisioning.next_request(tx, allocation_id) if lease.take(tx) else None
            if request is None or request.step in done:
                return
            done.add(request.step)
            _call_provider(platform, lease, request)


def check_network(platform: Platform, name: str) -> None:
    """Take a pool's check as far as it will go now. The outbox asks until it has a verdict."""
    if not _may_manage(platform, name):
        return
    with _leased(platform, f"network:{name}") as lease:
        with platform.write() as tx:
            check_id = pool_networks.pending_check(tx, name) if lease else None
        if check_id is None:
            return
        errors: list[ProviderError] = []
        verdict = _call(platform, name, lambda p: _for_pods(p).check_network(check_id), errors)
        with platform.write() as tx:
            if verdict:
                pool_networks.record_verdict(tx, name, check_id, verdict)
            elif errors:
                failure = Message("fleet.network_check_failed", problem=message_of(errors[0]))
                pools.record_error(tx, name, failure)
        if verdict or (errors and isinstance(errors[0], StartFailed)):
            # If this fails, the next try or the sweep deletes them.
            _call(platform, name, methodcaller("destroy", Machine(check_id, {})), errors)


def sweep(platform: Platform, name: str) -> None:
    """End what this installation made and has lost track of."""
    if not _may_manage(platform, name):
        return
    with _leased(platform, f"sweep:{name}") as lease:
        if not lease:
            return
        errors: list[ProviderError] = []
        machines = _call(platform, name, lambda provider: provider.machines(), errors) or []
        # Read second: a row is written before its machine is made, so no new one looks stray.
        with platform.read() as tx:
            strays = allocations.strays_among(tx, [machine.id for machine in machines])
        if strays and name != pools.LOCAL:
            # A database that has been rolled back this moment would take good machines for strays.
            recovery.check(platform, is_thorough=False)
            if not _may_manage(platform, name):
                return
        for machine in machines:
            if machine.id in strays:
                log.warning("ending a stray machine", pool=name, machine=machine.id)
                _call(platform, name, methodcaller("destroy", machine), errors)
        _erase_files(platform, name, errors)
        _delete_folders(platform, name, errors)
        applied = _set_outbound(platform, name, errors)
        with platform.write() as tx:
            if errors:
                failure = Message("fleet.sweep_failed", problem=message_of(errors[0]))
                pools.record_error(tx, name, failure)
            scaling.record_sweep(tx, name, is_clean=not errors)
            provisioning.record_outbound(tx, name, applied)


def _set_outbound(
    platform: Platform, pool: str, errors: list[ProviderError]
) -> dict[str, OutboundPolicy | None]:
    """Return what each running gang has now, or None where that is not known."""
    with platform.read() as tx:
        policies = provisioning.outbound_policies(tx, pool)
    earlier_errors = len(errors)
    if policies:
        _call(platform, pool, lambda provider: _for_pods(provider).set_outbound(policies), errors)
    return dict.fromkeys(policies) if len(errors) > earlier_errors else {**policies}


def _erase_files(platform: Platform, pool: str, errors: list[ProviderError]) -> None:
    with platform.read() as tx:
        due = provisioning.due_erasures(tx, pool)
        job_ids = {files.org_id: org_data.started_job_ids(tx, files.org_id) for files in due}
    for files in due:
        erase = partial(_erase, files.org_id, job_ids[files.org_id], files.host)
        is_done = bool(_call(platform, pool, erase, errors))
        with platform.write() as tx:
            provisioning.record_erasure_progress(tx, files, is_done=is_done)


def _erase(org_id: str, job_ids: list[str], host: str, provider: Provider) -> bool:
    return isinstance(provider, Eraser) and provider.erase(org_id, job_ids, host)


def _delete_folders(platform: Platform, pool: str, errors: list[ProviderError]) -> None:
    """Those that their owners have deleted, from a mount on which no agent can do it."""
    mount_id = nodes.mount_of_pool(pool)
    with platform.read() as tx:
        due = mounts.tasks(tx, mount_id, to_delete=True)
    for task in due:
        if _call(platform, pool, partial(_delete_from_mount, task), errors):
            with platform.write() as tx:
                mounts.record_result(tx, mount_id, MountResult(task=task, was_found=True))


def _delete_from_mount(task: MountTask, provider: Provider) -> bool:
    return isinstance(provider, Eraser) and provider.delete_folder(task.org_id, task.subject_id)


def _may_manage(platform: Platform, pool: str) -> bool:
    """If not, the task stays in the outbox for after the take-over."""
    is_owner = local_pool.owns_local_agents if pool == pools.LOCAL else timelines.is_in_charge
    if is_owner(platform):
        return True
    with platform.write() as tx:
        pools.record_error(tx, pool, local_pool.NOT_IN_CHARGE)
    return False


def _call_provider(platform: Platform, lease: Lease, request: ProviderRequest) -> None:
    if request.step == "destroy":
        repairs.leave_unfit_nodes(platform)  # While the rows still say why.
    errors: list[ProviderError] = []
    is_queued = bool(_call(platform, request.pool, partial(_take_step, platform, request), errors))
    error = errors[0] if errors else None
    if error:
        log.warning("a provider failed", pool=request.pool, step=request.step, error=str(error))
    with platform.write() as tx:
        if lease.take(tx):
            _record(tx, request, is_queued, error)


def _take_step(platform: Platform, request: ProviderRequest, provider: Provider) -> bool:
    """Return whether the machine is still queued for capacity."""
    if request.step == "create":
        provider.create(request)
        return False
    _record_pod_times(platform, request, provider)  # Before the pods, and their times, are gone.
    if request.step == "destroy":
        provider.destroy(request.machine)
        _record_pod_times(platform, request, provider)
    return request.step == "check" and provider.check(request)


def _record_pod_times(platform: Platform, request: ProviderRequest, provider: Provider) -> None:
    if attempt_id := request.timed_attempt_id:
        pods = _for_pods(provider).pod_times(request.machine)
        with platform.write() as tx:
            pod_times.record(tx, attempt_id, pods, are_to_be_deleted=request.step == "destroy")


def _for_pods(provider: Provider) -> PodProvider:
    return cast(PodProvider, provider)


def _record(tx: Tx, request: ProviderRequest, is_queued: bool, error: ProviderError | None) -> None:
    allocation_id = request.machine.id
    # A machine that has worked is not given up for one failed request.
    is_refused = request.step == "create" and not request.has_been_up
    if error and (is_refused or isinstance(error, StartFailed)):
        code = error.code if isinstance(error, StartFailed) else provisioning.PROVISION_FAILED
        provisioning.record_failure(tx, allocation_id, code, message_of(error))
    elif error:  # It is tried again until its deadline.
        pools.record_error(tx, request.pool, message_of(error), request.names[0])
    elif request.step == "create":
        provisioning.record_created(tx, allocation_id)
        provisioning.record_outbound(tx, request.pool, {allocation_id: request.outbound})
    elif request.step == "check":
        provisioning.record_waiting(tx, allocation_id, is_queued)
    elif request.step == "destroy":
        provisioning.record_destroyed(tx, allocation_id)


def _call(
    platform: Platform, pool: str, call: Callable[[Provider], _Answer], errors: list[ProviderError]
) -> _Answer | None:
    """None if the pool has no provider, or it fails. A failure is added to `errors`."""
    try:
        with platform.read() as tx:
            config = pools.provider_config(tx, pool)
        if config:
            return call(providers.build(config, platform.settings))
    except vault.Locked as error:
        errors.append(ProviderError(error.message))
    except ProviderError as error:
        credentials = "\n".join(config.credentials.values()) if config else ""
        error.args = (_redacted(message_of(error), credentials),)
        errors.append(error)
    return None


def _redacted(message: Message, credentials: str) -> Message:
    """Each text in it as one short line, with no credential."""
    params = dict(message.params)
    for name, value in params.items():
        if isinstance(value, dict):
            params[name] = _redacted(Message.from_json(value), credentials)
        elif isinstance(value, str):
            for line in filter(None, map(str.strip, credentials.splitlines())):
                value = value.replace(line, "***")
            params[name] = " ".join(value.replace("\0", "").split())[:_MAX_ERROR_CHARACTERS]
    return Message(message.code, **params)


@contextmanager
def _leased(platform: Platform, name: str) -> Iterator[Lease | None]:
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
