"""What a customer does with transfers, and their expiry."""

from datetime import timedelta

from sqlalchemy import delete, func, select

from gardu import models as answers
from gardu.files import tree
from gardu.messages import Message
from gardu_server.billing import wallets
from gardu_server.core import bus, vault
from gardu_server.core.errors import Forbidden, Invalid, Refusal, TooMany
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.core.translation import translate
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, Permission, get_scoped, scoped
from gardu_server.storage.models import Space, Volume
from gardu_server.storage.transfers import addresses, credentials, stored_source
from gardu_server.storage.transfers.addresses import InVolume, S3Prefix
from gardu_server.storage.transfers.errors import Failed
from gardu_server.storage.transfers.models import FetchedChunk, Transfer
from gardu_server.storage.transfers.outbound_rules import OUTBOUND_OFF
from gardu_server.storage.transfers.requests import ExportIn, ImportIn, Options
from gardu_server.storage.volumes import billing, versions
from gardu_server.storage.volumes import service as volumes

MAX_UNFINISHED = 100
KEPT = timedelta(days=30)
_CHUNKS_KEPT = timedelta(days=2)  # Longer than the store keeps a chunk that no file uses.


class _NothingThere(Refusal):
    STATUS, CODE = 404, "not_found"


def start_import(
    tx: Tx, caller: Caller, name: str, asked: ImportIn, network: answers.NetworkSettings
) -> answers.VolumeTransfer:
    volume, address = volumes.locked(tx, caller, name), addresses.parse(asked.source)
    space = tx.get_one(Space, volume.space_id)
    billing.require_allowed(tx, space, billing.used_bytes(tx, space))
    options = Options(**asked.model_dump(), target_path=_target_path(tx, volume, asked.path))
    target = f"{volume.name}:/{options.target_path}"
    if not isinstance(address, InVolume):
        transfer = _add(tx, volume.org_id, "import", address.shown, target, options)
        _connect_outside(tx, caller, transfer, asked.source, network)
    else:
        source, path = _stored_source(tx, caller, address, asked.snapshot)
        options.source_volume, options.source_path = address
        if source.id == volume.id and not asked.snapshot:
            own_name = address.path.rpartition("/")[2] if asked.keep_folder_name else ""
            _require_apart(path, tree.join(options.target_path.removesuffix("/"), own_name))
        transfer = _add(tx, volume.org_id, "copy", address.shown, target, options)
        transfer.source_volume_id = source.id
    transfer.target_volume_id = volume.id
    return _started(tx, transfer)


def start_export(
    tx: Tx, caller: Caller, name: str, asked: ExportIn, network: answers.NetworkSettings
) -> answers.VolumeTransfer:
    org_id = caller.require(Permission.RUN_JOBS)
    billing.lock(tx, org_id)
    wallets.funds_for_new(tx, org_id)  # A suspended organisation runs nothing.
    address = InVolume(name.strip().lower(), asked.path)
    source, _ = _stored_source(tx, caller, address, asked.snapshot)
    options = Options(**asked.model_dump(), source_volume=address.name, source_path=address.path)
    target = addresses.parse(asked.target).shown
    transfer = _add(tx, org_id, "export", address.shown, target, options)
    transfer.source_volume_id = source.id
    _connect_outside(tx, caller, transfer, asked.target, network)
    return _started(tx, transfer)


def _target_path(tx: Tx, volume: Volume, path: str) -> str:
    """With a final slash if it is a folder."""
    if not path or path.endswith("/"):
        return path
    found = versions.rows_at(tx, volume, [path]).get(path)
    return f"{path}/" if found and found.kind == "folder" else path


def _stored_source(
    tx: Tx, caller: Caller, address: InVolume, snapshot: str | None
) -> tuple[Volume, str]:
    """With the path that its links lead to."""
    seen = volumes.view(tx, caller, address.name, snapshot)
    if stored_source.is_arranged(seen, address.path):
        return seen.volume, address.path  # Only the worker can tell, from all of the outputs.
    path = volumes.followed(tx, seen, address.path)
    if not tx.scalar(select(versions.at(seen.volume, seen.version, path).exists())):
        raise _NothingThere(Message("transfers.nothing_there", source=address.shown))
    return seen.volume, path


def _require_apart(source_path: str, target_path: str) -> None:
    """Or a copy that is taken up again would copy its own files."""
    if not source_path or f"{target_path}/".startswith(f"{source_path}/"):
        raise Invalid("path", Message("transfers.into_itself"))


def _add(
    tx: Tx, org_id: str, kind: answers.TransferKind, source: str, target: str, options: Options
) -> Transfer:
    unfinished = select(func.count()).where(Transfer.org_id == org_id, Transfer.due_at.is_not(None))
    if tx.scalars(unfinished).one() >= MAX_UNFINISHED:
        raise TooMany(Message("transfers.too_many", limit=MAX_UNFINISHED))
    return Transfer(
        id=new_id("trf"),
        org_id=org_id,
        kind=kind,
        source=source,
        target=target,
        options=options.model_dump(exclude_defaults=True),
        state="queued",
        due_at=tx.now,
        created_at=tx.now,
    )


def _connect_outside(
    tx: Tx, caller: Caller, transfer: Transfer, url: str, network: answers.NetworkSettings
) -> None:
    if not network.outbound_enabled:
        raise Forbidden(Message("transfers.outbound_off"), code=OUTBOUND_OFF)
    options = Options.model_validate(transfer.options)
    values = credentials.read(tx, transfer.org_id, options.secrets)
    if isinstance(addresses.parse(url), S3Prefix):
        credentials.s3_key(values)
    else:
        credentials.token(values)
    transfer.sealed_url = vault.seal(tx.settings, transfer.id, {"url": url})
    facts = {"source": transfer.source, "target": transfer.target, "endpoint": options.endpoint}
    action = f"volume.{transfer.kind}_started"
    audit.record(tx, caller.actor, action, transfer.org_id, transfer.id, **facts)


def _started(tx: Tx, transfer: Transfer) -> answers.VolumeTransfer:
    tx.add(transfer)
    tx.flush()
    tx.wake(bus.TRANSFERS)
    return _view(transfer)


def get(tx: Tx, caller: Caller, transfer_id: str) -> answers.VolumeTransfer:
    return _view(_own(tx, caller.require(Permission.SEE_JOBS), transfer_id))


def list_transfers(
    tx: Tx, caller: Caller, name: str | None, paging: PageRequest
) -> Rows[answers.VolumeTransfer]:
    query = scoped(Transfer, caller.require(Permission.SEE_JOBS))
    if name is not None:
        volume_id = volumes.find(tx, caller, name).id
        query = query.where(
            (Transfer.source_volume_id == volume_id) | (Transfer.target_volume_id == volume_id)
        )
    found = paginate(tx, query, Transfer.id, paging, newest_first=True)
    return Rows([_view(transfer) for transfer in found.items], found.next_cursor)


def cancel(tx: Tx, caller: Caller, transfer_id: str) -> answers.VolumeTransfer:
    transfer = _own(tx, caller.require(Permission.RUN_JOBS), transfer_id)
    tx.refresh(transfer, with_for_update=True)
    if transfer.finished_at is None:
        end(tx, transfer, "cancelled", None)
        tx.wake(bus.TRANSFERS)
    return _view(transfer)


def end(tx: Tx, transfer: Transfer, state: answers.TransferState, failure: Failed | None) -> None:
    """The caller has locked its row."""
    transfer.state, transfer.finished_at = state, tx.now
    transfer.reason_code = failure.code if failure else None
    transfer.reason_message = failure.message if failure else None
    transfer.lease_token = transfer.due_at = transfer.sealed_url = None


def forget_old(tx: Tx) -> None:
    tx.change(delete(Transfer).where(Transfer.finished_at < tx.now - KEPT))
    tx.change(delete(FetchedChunk).where(FetchedChunk.created_at < tx.now - _CHUNKS_KEPT))


def _own(tx: Tx, org_id: str, transfer_id: str) -> Transfer:
    return get_scoped(tx, Transfer, org_id, Message("transfers.noun_transfer"), id=transfer_id)


def _view(transfer: Transfer) -> answers.VolumeTransfer:
    reason = None
    if transfer.reason_code and transfer.reason_message:
        text = translate(transfer.reason_message)
        reason = answers.Reason(code=transfer.reason_code, message=text)
    fields = answers.VolumeTransfer.model_fields.keys() - {"reason"}
    return answers.VolumeTransfer(reason=reason, **{f: getattr(transfer, f) for f in fields})
