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
from gardu_server.core.recovery.models import JournalEntry, Timeline
from gardu_server.core.settings import Settings
from gardu_server.ops import privacy
from gardu_server.ops.backup import access_holds, history, replay
from gardu_server.ops.backup.history import Branch, History
from gardu_server.ops.schema import metadata

log = structlog.get_logger()

_PERIOD_SECONDS = 10
_SILENCE = timedelta(seconds=3 * _PERIOD_SECONDS)  # With no pulse for so long, a database is dead.
_SERIES_LETTERS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's: none is mistaken for another.
_LOOP = "journal"


class Fork(NamedTuple):
    """A new timeline whose files are in the stores, and which the database is yet to enter."""

    branch: Branch
    parent: Branch | None
    history: History


@contextmanager
def watching(platform: Platform, *, needs_store: bool = True) -> Iterator[None]:
    """Around a server, which so serves nothing before the database has been checked."""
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
            if _is_elsewhere(tx, tx.get(Timeline, 1)):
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
        if (timeline := tx.get(Timeline, 1)) is None:
            return
        is_elsewhere = _is_elsewhere(tx, timeline)
        has_failed_over = timelines.has_failed_over(tx, timeline)
    started_ns = journal.written_ns(platform.settings, timeline.name, journal.START)
    is_own_store = started_ns == timeline.started_ns
    if not (is_own_store or needs_store):
        return
    if has_failed_over and is_own_store and not _is_behind(platform, timeline.name):
        if not (is_original_dead or _has_fallen_silent(platform, timeline)):
            return
        _succeed_the_original(platform, timeline)
    elif is_elsewhere or (started_ns and _is_behind(platform, timeline.name, is_thorough)):
        _branch_off(platform, timeline.name)
    elif started_ns is None:
        platform.has_journal = False
        return
    elif not is_own_store:
        is_move = _is_only_the_store_copied(platform, timeline)
        _branch_off(platform, timeline.name, is_latest=is_move, is_move=is_move)
    journal.catch_up(platform)
    _beat(platform)
    platform.has_journal = True


def begin(platform: Platform) -> None:
    """Give the database its first timeline, if it has none."""
    settings = platform.settings
    with platform.read() as tx:
        if tx.get(Timeline, 1):
            return
        origin = _origin(tx)
    for name, files in journal.contents(settings).items():
        # A dump from before there was a journal, of an installation that has one by now.
        if history.PULSE in files and journal.read(settings, name, journal.START) == origin != "":
            _branch_off(platform, None)
            return
    first = _start(settings, origin, pulse=0)
    with platform.write() as tx:
        facts = {"fingerprint": timelines.fingerprint(tx), "is_copy": False, "ancestors": []}
        tx.insert_if_absent(Timeline, id=1, **dict(first), **facts)


def prepare_fork(database: Platform, settings: Settings) -> Fork:
    """Read the journal, and open a new timeline in the store that `settings` name."""
    with database.read() as tx:
        timeline, origin = tx.get(Timeline, 1), _origin(tx)
        known_ids = set(tx.scalars(select(JournalEntry.id)))
    parent = Branch.model_validate(timeline, from_attributes=True) if timeline else None
    found = history.since(settings, [parent] if parent else [], known_ids)
    pulses = [history.pulse_of(store, name) for name, store in found.stores.items()]
    return Fork(
        _start(settings, origin, max([parent.pulse if parent else 0, *pulses])), parent, found
    )


def tell_parent(fork: Fork, *, replaces: bool = False) -> None:
    """So that a later restore of the same backup learns what is revoked on the new timeline."""
    if fork.parent and (store := fork.history.stores.get(fork.parent.name)):
        link = history.COPY_PREFIX + fork.branch.name
        journal.write(store, fork.parent.name, link, fork.branch.model_dump_json())
        if replaces:
            journal.write(store, fork.parent.name, history.REPLACED, fork.branch.name)


def enter_fork(tx: Tx, fork: Fork, fingerprint: str, *, is_move: bool = False) -> None:
    """`is_move` says that the database is the only one in use, and has lost nothing."""
    timeline = tx.get(Timeline, 1) or Timeline(id=1, ancestors=[])
    for name, value in fork.branch:
        setattr(timeline, name, value)
    timeline.fingerprint = fingerprint
    if not is_move:
        timeline.is_copy = True
        timeline.series = "R" + "".join(secrets.choice(_SERIES_LETTERS) for _ in range(7))
        if fork.parent:
            timeline.ancestors = [*timeline.ancestors, fork.parent.model_dump()]
    tx.add(timeline)
    _make_good(tx, fork.history)
    if not fork.history.is_complete:
        replay.end_short_lived(tx)
        access_holds.hold_all(tx)


def take_over(platform: Platform) -> None:
    """Make this database the installation's own. Any other that shares its journal steps back."""
    check(platform, is_original_dead=True)
    if not platform.has_journal:  # The database is where it was, with a new and empty store.
        _branch_off(platform, _current(platform).name, is_latest=True)
    timeline = _current(platform)
    with platform.read() as tx:
        known_ids = set(tx.scalars(select(JournalEntry.id)))
    # The original may have gone on since the copy was made.
    ancestors = list(map(Branch.model_validate, timeline.ancestors))
    found = history.since(platform.settings, ancestors, known_ids) if ancestors else History()
    for name, store in found.stores.items():
        if name != timeline.name:
            journal.write(store, name, history.REPLACED, timeline.name)
    with platform.write() as tx:
        _make_good(tx, found)
        tx.change(update(Timeline).values(is_copy=False, ancestors=[]))
        tx.wake(_LOOP, bus.RECONCILER)
    check(platform)
    privacy.finish_erasures(platform)


def warnings(platform: Platform) -> list[str]:
    """What the operator has yet to do."""
    found, settings = [], platform.settings
    # Or the command would go to the default folder, which may be the original's.
    place = "" if settings.database_url else f" --data-dir {shlex.quote(str(settings.data_dir))}"
    with platform.read() as tx:
        timeline = tx.get(Timeline, 1)
        if timeline and not timeline.is_copy and timelines.has_failed_over(tx, timeline):
            found.append(
                "PostgreSQL has failed over. Machines, mail, webhooks and invoices wait for "
                f"{_SILENCE.seconds} seconds, to see that the old server has stopped."
            )
        elif timelines.is_copy(tx):
            found.append(
                "This database is a copy, or was restored or moved. It starts and ends no pool's "
                "machines, sends no mail or webhooks, and deletes no files. If it replaces the "
                f"original, stop that and run 'gardu admin take-over{place}'."
            )
        elif not platform.has_journal:
            found.append(
                "This process cannot find the journal in its store, so it leaves machines, mail, "
                "webhooks and files alone. Give it the store of the other servers; if the store "
                f"has been replaced, run 'gardu admin take-over{place}'."
            )
        if count := len(access_holds.listed(tx)):
            found.append(
                f"Keys, people and nodes are on hold ({count} in all), since the journal of what "
                "was revoked after the backup is gone. Review them with "
                f"'gardu admin confirm{place}'."
            )
    return found


def _warn(platform: Platform) -> None:
    for text in warnings(platform):
        log.warning(text)


def _is_behind(platform: Platform, name: str, is_thorough: bool = True) -> bool:
    """The store is read first, since whatever it has was committed before."""
    settings = platform.settings
    if journal.written_ns(settings, name, history.REPLACED) is not None:
        return True
    pulse = history.pulse_of(settings, name)
    files = journal.contents(settings)[name] if is_thorough else []
    entry_ids = {file for file in files if file.startswith(journal.ENTRY_PREFIX)}
    with platform.read() as tx:
        if entry_ids and entry_ids - set(tx.scalars(select(JournalEntry.id))):
            return True
        return pulse > tx.get_one(Timeline, 1).pulse


def _has_fallen_silent(platform: Platform, timeline: Timeline) -> bool:
    return timeline.pulsed_at is not None and platform.clock() >= timeline.pulsed_at + _SILENCE


def _succeed_the_original(platform: Platform, timeline: Timeline) -> None:
    """Should that come back, it is behind the journal, and so counts as a copy."""
    with platform.write() as tx:
        unchanged = update(Timeline).filter_by(name=timeline.name)
        tx.change(unchanged.values(fingerprint=timelines.fingerprint(tx)))
    log.info("PostgreSQL has failed over, and the journal shows no loss")


def _is_only_the_store_copied(platform: Platform, timeline: Timeline) -> bool:
    """Or else both may have come from one archive, and neither knows what followed it."""
    with platform.read() as tx:
        if not timelines.may_have_been_put_back(tx, timeline):
            return True
    branch = Branch.model_validate(timeline, from_attributes=True)
    store = history.original_store(platform.settings, branch)
    return store is not None and history.pulse_of(store, timeline.name) <= timeline.pulse


def _beat(platform: Platform) -> None:
    with platform.write() as tx:
        timeline = tx.get_one(Timeline, 1, with_for_update=True)
        if _is_elsewhere(tx, timeline):
            return  # It has been restored this moment.
        timeline.pulse += 1
        timeline.pulsed_at, timeline.address = tx.now, timelines.address(tx)
        timeline.store_folder = history.store_folder(platform.settings)  # It may have been renamed.
    journal.write(platform.settings, timeline.name, history.PULSE, str(timeline.pulse))


def _branch_off(
    platform: Platform, name: str | None, *, is_latest: bool = False, is_move: bool = False
) -> None:
    """Leave the timeline of this name, unless another process has done so meanwhile."""
    fork = prepare_fork(platform, platform.settings)
    tell_parent(fork)
    if is_latest:
        fork = fork._replace(history=History())
    elif _was_put_back_with_its_store(platform, fork):
        fork.history.is_complete = False
    with platform.write() as tx:
        leases.lock(tx, "timeline")  # There may be no row to lock.
        timeline = tx.get(Timeline, 1, with_for_update=True)
        if (timeline and timeline.name) == name:
            enter_fork(tx, fork, timelines.fingerprint(tx), is_move=is_move)


def _was_put_back_with_its_store(platform: Platform, fork: Fork) -> bool:
    """`rsync --delete` replaces SQLite's file and drops the later entries, but keeps the start."""
    settings = platform.settings
    if settings.database_url or settings.store or fork.parent is None:
        return False
    with platform.read() as tx:
        is_replaced = _is_elsewhere(tx, tx.get(Timeline, 1))
    return is_replaced and fork.history.stores.get(fork.parent.name) == settings


def _make_good(tx: Tx, found: History) -> None:
    if found.missed:
        replay.apply(tx, found.missed.values())
        replay.end_short_lived(tx)


def _start(settings: Settings, origin: str, pulse: int) -> Branch:
    name = new_id("timeline")
    journal.write(settings, name, journal.START, origin)
    started_ns = journal.written_ns(settings, name, journal.START) or 0
    folder = history.store_folder(settings)
    return Branch(name=name, store_folder=folder, started_ns=started_ns, pulse=pulse)


def _current(platform: Platform) -> Timeline:
    with platform.read() as tx:
        return tx.get_one(Timeline, 1)


def _is_elsewhere(tx: Tx, timeline: Timeline | None) -> bool:
    return timeline is not None and timeline.fingerprint != timelines.fingerprint(tx)


def _origin(tx: Tx) -> str:
    """What all copies of one installation share: the id of its first audit entry."""
    return tx.scalar(select(func.min(metadata().tables["audit_log"].c.id))) or ""
