"""The worker's loop for transfers. Each has a thread of its own, under a lease on its row."""

import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import structlog
from sqlalchemy import func, select
from sqlalchemy.exc import OperationalError

from gardu.messages import Message
from gardu.models import NetworkSettings
from gardu_server.core import bus, metrics
from gardu_server.core.errors import Refusal
from gardu_server.core.loop import running_loop, suppress_and_log
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import timelines
from gardu_server.notifications import address_guard
from gardu_server.storage.transfers import connections, service, work
from gardu_server.storage.transfers.errors import Failed, Stopped
from gardu_server.storage.transfers.models import Transfer
from gardu_server.storage.transfers.outbound_rules import Interface, Rules
from gardu_server.storage.transfers.run import Run, Wait
from gardu_server.storage.volumes import billing

log = structlog.get_logger()

LEASE = timedelta(seconds=20)
MAX_FOR_ORG = 2
MAX_AT_ONCE = 16
_MAX_WITH_SECONDS = 8  # Above this, a worker starts only an organisation's first transfer.


class Runner:
    def __init__(
        self,
        platform: Platform,
        network_of: Callable[[Tx, str], NetworkSettings],
        own_interfaces: Callable[[], Sequence[Interface]],
        resolver: address_guard.Resolver = address_guard.resolve,
        wait: Wait = threading.Event.wait,
    ) -> None:
        self._platform, self._network_of = platform, network_of
        self._own_interfaces, self._resolver, self._wait = own_interfaces, resolver, wait
        self._threads: dict[Run, threading.Thread] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with running_loop(self._platform, bus.TRANSFERS, self.step, period_seconds=1):
                yield
        finally:
            self.stop(2)

    def stop(self, seconds: float) -> None:
        """Each transfer gives its lease back, so that the next worker goes on at once."""
        for run in list(self._threads):
            run.stopping.set()
        self.join(seconds)

    def join(self, seconds: float) -> None:
        threads = list(self._threads.values())
        for thread in threads:
            thread.join(seconds / len(threads))

    def step(self) -> None:
        for run in list(self._threads):
            with suppress_and_log("renewing a transfer", transfer_id=run.transfer.id):
                self._renew(run)
        if not timelines.is_in_charge(self._platform):
            return  # This is a restored copy, and the original carries out the same ones.
        with self._platform.read() as tx:
            due = select(Transfer.org_id).where(Transfer.due_at <= tx.now).group_by(Transfer.org_id)
            org_ids = tx.scalars(due.order_by(func.min(Transfer.id))).all()
        # Every organisation's first transfer comes before anyone's second.
        for most_for_org, most in ((1, MAX_AT_ONCE), (MAX_FOR_ORG, _MAX_WITH_SECONDS)):
            for org_id in org_ids:
                here = Counter(run.transfer.org_id for run in list(self._threads))
                if here.total() < most and here[org_id] < most_for_org:
                    with suppress_and_log("starting a transfer", org_id=org_id):
                        self._start_next(org_id)

    def _renew(self, run: Run) -> None:
        with self._platform.write() as tx:
            if row := run.leased_row(tx):
                row.due_at = tx.now + LEASE
                run.save_progress(row)
                run.network = self._network_of(tx, row.org_id)
            else:
                run.stopping.set()

    def _start_next(self, org_id: str) -> None:
        with self._platform.write() as tx:
            billing.lock(tx, org_id)
            own = select(Transfer).filter_by(org_id=org_id)
            if len(tx.scalars(own.where(Transfer.due_at > tx.now)).all()) >= MAX_FOR_ORG:
                return
            here = [run.transfer.id for run in list(self._threads)]
            due = own.where(Transfer.due_at <= tx.now, Transfer.id.not_in(here))
            transfer = tx.scalar(due.order_by(Transfer.id).limit(1).with_for_update())
            if transfer is None:
                return
            transfer.state, transfer.due_at = "running", tx.now + LEASE
            transfer.lease_token = secrets.token_hex(16)
            run = Run(self._platform, transfer, self._network_of(tx, org_id), self._wait)
        thread = threading.Thread(target=self._serve, args=[run], name=transfer.id, daemon=True)
        self._threads[run] = thread
        thread.start()

    def _serve(self, run: Run) -> None:
        # If the database is away, the lease runs out, and the transfer is taken up again.
        with suppress_and_log("transfer", transfer_id=run.transfer.id):
            try:
                work.carry_out(run, partial(self._connect, run))
            except Stopped:
                self._give_back(run)
            except (Failed, Refusal) as error:
                self._end(run, Failed(error.code, error.message))
            except OperationalError:
                raise
            except Exception:
                metrics.FAILURES.labels("transfer").inc()
                log.exception("a transfer broke", transfer_id=run.transfer.id)
                self._end(run, Failed("internal_error", Message("transfers.internal_error")))
            else:
                self._end(run, None)
        del self._threads[run]
        self._platform.bus.publish([bus.TRANSFERS])

    def _connect(self, run: Run) -> connections.Connections:
        allowed = connections.allowed_destinations(self._platform.settings)
        rules = Rules(allowed, self._own_interfaces())
        return connections.Connections(rules, lambda: run.network, self._resolver)

    def _give_back(self, run: Run) -> None:
        with self._platform.write() as tx:
            if row := run.leased_row(tx):
                run.save_progress(row)
                row.lease_token, row.due_at = None, tx.now

    def _end(self, run: Run, failure: Failed | None) -> None:
        with self._platform.write() as tx:
            if row := run.leased_row(tx):
                run.save_progress(row)
                service.end(tx, row, "failed" if failure else "succeeded", failure)
