"""Notices that the database is a restored one or a copy, makes it safe, and lets it take over."""

import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import structlog
from sqlalchemy import func, select, update

from gardu.errors import GarduError
from gardu_server.core import bus, leases
from gardu_server.core.errors import Unavailable
from gardu_server.core.ids import new_id
from gardu_server.core.loop import running_loop
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.recovery import journal, timelines
from gardu_server.core.recovery.timelines import Timeline
from gardu_server.core.settings import Settings
from gardu_server.ops import journal_store, org_data
from gardu_server.ops.backup import access_holds, replay
from gardu_server.ops.journal_store import Branch, History, history_since, store_folder
from gardu_server.ops.schema import table

log = structlog.get_logger()

_PERIOD_SECONDS = 10
_DEAD_AFTER = timedelta(seconds=3 * _PERIOD_SECONDS)  # Without a pulse.
_SERIES_LETTERS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's: none is mistaken for another.
_LOOP = "journal"


class Fork(NamedTuple):
    """A new timeline whose files are in the stores, and which the database is yet to enter."""

    branch: Branch
    parent: Branch | None
    history: History


@contextmanager
def watching(platform: Platform, *, needs_store: bool = True) -> Iterator[None]:
    """Check the database before the server inside starts, and then periodically."""
    is_first = True

    def step() -> None:
        nonlocal is_first
        check(platform, is_thorough=is_first, needs_store=needs_store)
        is_first = False

    platform.has_journal = not needs_store
    try:
        step()
    except Unavailable:
        with platform.read() as tx:
            if timelines.has_moved(tx):
                raise GarduError(
                    "this database is a copy or was restored, and the store is away, which says "
                    "what has been revoked since; start again when it is back"
                ) from None
    with (
        running_loop(platform, _LOOP, step, _PERIOD_SECONDS),
        running_loop(platform, "restore warnings", partial(_warn, platform), period_seconds=60),
    ):
        yield


def check(
    platform: Platform,
    *,
    is_thorough: bool = True,
    needs_store: bool = True,
    is_original_dead: bool = False,
) -> None:
    """`is_thorough` compares every entry. A process without `needs_store` may lack the store."""
    if needs_store:
        begin(platform)
    with platform.read() as tx:
        timeline = timelines.current(tx)
        if timeline is None:
            return
        has_moved = timelines.has_moved(tx)
        has_failed_over = timelines.has_failed_over(tx, timeline)
    started_ns = journal_store.written_ns(platform.settings, timeline.name, journal_store.START)
    is_own_store = started_ns == timeline.started_ns
    if not (is_own_store or needs_store):
        return
    if has_failed_over and is_own_store and not _is_behind(platform, timeline.name):
        if not (is_original_dead or _has_fallen_silent(platform, timeline)):
            return
        _finish_failover(platform, timeline)
    elif has_moved or (started_ns and _is_behind(platform, timeline.name, is_thorough)):
        _fork(platform, timeline.name)
    elif started_ns is None:
        platform.has_journal = False
        return
    elif not is_own_store:
        is_move = _is_only_the_store_copied(platform, timeline)
        _fork(platform, timeline.name, is_latest=is_move, is_move=is_move)
    journal_store.catch_up(platform)
    _write_pulse(platform)
    platform.has_journal = True


def begin(platform: Platform) -> None:
    """Give the database its first timeline, if it has none."""
    settings = platform.settings
    with platform.read() as tx:
        if timelines.current(tx):
            return
        installation_id = _installation_id(tx)
    for name, files in journal_store.contents(settings).items():
        # A dump from before there was a journal, of an installation that has one by now.
        has_run = installation_id and journal_store.PULSE in files
        if has_run and journal_store.read(settings, name, journal_store.START) == installation_id:
            _fork(platform, None)
            return
    first = _start_timeline(settings, installation_id, pulse=0)
    with platform.write() as tx:
        facts = {"fingerprint": timelines.fingerprint(tx), "is_copy": False, "ancestors": []}
        tx.insert_if_absent(Timeline, id=1, **dict(first), **facts)


def prepare_fork(database: Platform, settings: Settings) -> Fork:
    """Read the journal, and open a new timeline in the store that `settings` name."""
    with database.read() as tx:
        timeline, installation_id = timelines.current(tx), _installation_id(tx)
        known_ids = journal.known_ids(tx)
    parent = Branch.model_validate(timeline, from_attributes=True) if timeline else None
    found = history_since(settings, [parent] if parent else [], known_ids)
    pulses = [journal_store.pulse_of(store, name) for name, store in found.stores.items()]
    pulse = max([parent.pulse if parent else 0, *pulses])
    return Fork(_start_timeline(settings, installation_id, pulse), parent, found)


def link_from_parent(fork: Fork, *, replaces: bool = False) -> None:
    """So that a later restore of the same backup learns what is revoked on the new timeline."""
    if fork.parent and (store := fork.history.stores.get(fork.parent.name)):
        link = journal_store.COPY_PREFIX + fork.branch.name
        journal_store.write(store, fork.parent.name, link, fork.branch.model_dump_json())
        if replaces:
            journal_store.write(store, fork.parent.name, journal_store.REPLACED, fork.branch.name)


def enter_fork(tx: Tx, fork: Fork, fingerprint: str, *, is_move: bool = False) -> None:
    """`is_move` says that the database is the only one in use, and has lost nothing."""
    timeline = timelines.current(tx) or Timeline(id=1, ancestors=[])
    for name, value in fork.branch:
        setattr(timeline, name, value)
    timeline.fingerprint = fingerprint
    if not is_move:
        timeline.is_copy = True
        timeline.series = "R" + "".join(secrets.choice(_SERIES_LETTERS) for _ in range(7))
        if fork.parent:
            timeline.ancestors = [*timeline.ancestors, fork.parent.model_dump()]
    tx.add(timeline)
    _replay_missed(tx, fork.history)
    if not fork.history.is_complete:
        replay.end_short_lived(tx)
        access_holds.hold_all(tx)


def take_over(platform: Platform) -> None:
    """Make this database the installation's own. Any other that shares its journal steps back."""
    check(platform, is_original_dead=True)
    if not platform.has_journal:  # The database is where it was, with a new and empty store.
        with platform.read() as tx:
            name = tx.get_one(Timeline, 1).name
        _fork(platform, name, is_latest=True)
    with platform.read() as tx:
        timeline, known_ids = tx.get_one(Timeline, 1), journal.known_ids(tx)
    # The original may have gone on since the copy was made.
    ancestors = list(map(Branch.model_validate, timeline.ancestors))
    found = history_since(platform.settings, ancestors, known_ids) if ancestors else History()
    for name, store in found.stores.items():
        if name != timeline.name:
            journal_store.write(store, name, journal_store.REPLACED, timeline.name)
    with platform.write() as tx:
        _replay_missed(tx, found)
        tx.change(update(Timeline).values(is_copy=False, ancestors=[]))
        tx.wake(_LOOP, bus.RECONCILER)
    check(platform)
    org_data.finish_erasures(platform)


def warnings(platform: Platform) -> list[str]:
    """What the operator has yet to do."""
    found, settings = [], platform.settings
    # Or the command would go to the default folder, which may be the original's.
    option = "" if settings.database_url else f" --data-dir {shlex.quote(str(settings.data_dir))}"
    with platform.read() as tx:
        timeline = timelines.current(tx)
        if timeline and not timeline.is_copy and timelines.has_failed_over(tx, timeline):
            found.append(
                "PostgreSQL has failed over. Machines, mail, webhooks and invoices wait for "
                f"{_DEAD_AFTER.seconds} seconds, to see that the old server has stopped."
            )
        elif timelines.is_copy(tx):
            found.append(
                "This database is a copy, or was restored or moved. It starts and ends no pool's "
                "machines, sends no mail or webhooks, and deletes no files. If it replaces the "
                f"original, stop that and run 'gardu admin take-over{option}'."
            )
        elif not platform.has_journal:
            found.append(
                "This process cannot find the journal in its store, so it leaves machines, mail, "
                "webhooks and files alone. Give it the store of the other servers; if the store "
                f"has been replaced, run 'gardu admin take-over{option}'."
            )
        if count := len(access_holds.listed(tx)):
            found.append(
                f"Keys, people and nodes are on hold ({count} in all), since the journal of what "
                "was revoked after the backup is gone. Review them with "
                f"'gardu admin confirm{option}'."
            )
    return found


def _warn(platform: Platform) -> None:
    for text in warnings(platform):
        log.warning(text)


def _is_behind(platform: Platform, name: str, is_thorough: bool = True) -> bool:
    """The store is read first, since whatever it has was committed before."""
    settings = platform.settings
    if journal_store.written_ns(settings, name, journal_store.REPLACED) is not None:
        return True
    pulse = journal_store.pulse_of(settings, name)
    files = journal_store.contents(settings)[name] if is_thorough else []
    entry_ids = {file for file in files if file.startswith(journal.ENTRY_PREFIX)}
    with platform.read() as tx:
        if entry_ids and entry_ids - journal.known_ids(tx):
            return True
        return pulse > tx.get_one(Timeline, 1).pulse


def _has_fallen_silent(platform: Platform, timeline: Timeline) -> bool:
    return timeline.pulsed_at is not None and platform.clock() >= timeline.pulsed_at + _DEAD_AFTER


def _finish_failover(platform: Platform, timeline: Timeline) -> None:
    """If the old server comes back, it is behind the journal, and so counts as a copy."""
    with platform.write() as tx:
        unchanged = update(Timeline).filter_by(name=timeline.name)
        tx.change(unchanged.values(fingerprint=timelines.fingerprint(tx)))
    log.info("PostgreSQL has failed over, and the journal shows no loss")


def _is_only_the_store_copied(platform: Platform, timeline: Timeline) -> bool:
    """If not, both may come from one archive, and neither knows what happened after it."""
    with platform.read() as tx:
        if not timelines.has_restarted_since_pulse(tx, timeline):
            return True
    branch = Branch.model_validate(timeline, from_attributes=True)
    store = journal_store.original_store(platform.settings, branch)
    return store is not None and journal_store.pulse_of(store, timeline.name) <= timeline.pulse


def _write_pulse(platform: Platform) -> None:
    with platform.write() as tx:
        timeline = tx.get_one(Timeline, 1, with_for_update=True)
        if timelines.has_moved(tx):
            return  # It has been restored this moment.
        timeline.pulse += 1
        timeline.pulsed_at, timeline.address = tx.now, timelines.address(tx)
        timeline.store_folder = store_folder(platform.settings)  # It may have been renamed.
    journal_store.write(platform.settings, timeline.name, journal_store.PULSE, str(timeline.pulse))


def _fork(
    platform: Platform, name: str | None, *, is_latest: bool = False, is_move: bool = False
) -> None:
    """Leave the timeline of this name, unless another process has done so meanwhile."""
    fork = prepare_fork(platform, platform.settings)
    link_from_parent(fork)
    if is_latest:
        fork = fork._replace(history=History())
    elif _was_overwritten_with_its_store(platform, fork):
        fork.history.is_complete = False
    with platform.write() as tx:
        leases.lock(tx, "timeline")  # There may be no row to lock.
        timeline = tx.get(Timeline, 1, with_for_update=True)
        if (timeline and timeline.name) == name:
            enter_fork(tx, fork, timelines.fingerprint(tx), is_move=is_move)


def _was_overwritten_with_its_store(platform: Platform, fork: Fork) -> bool:
    """`rsync --delete` replaces SQLite's file and drops the later entries, but keeps the start."""
    settings = platform.settings
    if settings.database_url or settings.store or fork.parent is None:
        return False
    with platform.read() as tx:
        is_replaced = timelines.has_moved(tx)
    return is_replaced and fork.history.stores.get(fork.parent.name) == settings


def _replay_missed(tx: Tx, found: History) -> None:
    if found.missed:
        replay.apply(tx, found.missed.values())
        replay.end_short_lived(tx)


def _start_timeline(settings: Settings, installation_id: str, pulse: int) -> Branch:
    name = new_id("timeline")
    journal_store.write(settings, name, journal_store.START, installation_id)
    started_ns = journal_store.written_ns(settings, name, journal_store.START) or 0
    folder = store_folder(settings)
    return Branch(name=name, store_folder=folder, started_ns=started_ns, pulse=pulse)


def _installation_id(tx: Tx) -> str:
    """What all copies of one installation share: the id of its first audit entry."""
    return tx.scalar(select(func.min(table("audit_log").c.id))) or ""
