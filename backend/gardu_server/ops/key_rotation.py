"""Every value that is stored encrypted, and the change of the key."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, select, update

from gardu.errors import GarduError
from gardu_server.core import vault
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.ops.schema import table

# Each with the owner that its values were sealed for.
OWNERS = {
    "secrets.sealed": "{org_id}",
    "attempts.sealed_secrets": "{org_id}",  # After the secrets, which it is copied from.
    "webhooks.sealed_secrets": "{id}",
    "volume_transfers.sealed_url": "{id}",
    "pools.sealed_credentials": "pool:{name}",
    "credentials.sealed_totp": "{user_id}",
}


def rotate_key(platform: Platform) -> int:
    """Encrypt every value again, one to a transaction, and return how many."""
    settings, count = platform.settings, 0
    with platform.read() as tx:
        require_readable(tx, settings)
    if settings.encryption_key is None:
        vault.add_own_key(settings)
    for column, owner in _columns():
        keys = column.table.primary_key.columns
        with platform.read() as tx:
            found = tx.execute(select(*keys).where(column.is_not(None))).mappings().all()
        for key in found:
            with platform.write() as tx:
                this_row = [part == key[part.name] for part in keys]
                query = select(column.table).where(*this_row, column.is_not(None))
                if row := tx.execute(query.with_for_update(key_share=True)).mappings().first():
                    again = _resealed(settings, owner.format_map(row), row[column.name])
                    count += tx.change(
                        update(column.table).where(*this_row).values({column: again})
                    )
    if settings.encryption_key is None:
        vault.drop_old_own_keys(settings)
    return count


def require_readable(tx: Tx, settings: Settings) -> None:
    for column, owner in _columns():
        for row in tx.execute(select(column.table).where(column.is_not(None))).mappings().all():
            try:
                _resealed(settings, owner.format_map(row), row[column.name])
            except vault.Locked:
                raise GarduError(
                    f"no key opens what is encrypted in {column.table.name}; add the one that it "
                    "was encrypted with to GARDU_ENCRYPTION_KEY, after a comma"
                ) from None


def _columns() -> Iterator[tuple[Column[Any], str]]:
    for qualified_name, owner in OWNERS.items():
        table_name, _, column_name = qualified_name.partition(".")
        yield table(table_name).c[column_name], owner


def _resealed(settings: Settings, owner: str, value: bytes | dict[str, str]) -> object:
    def again(sealed: bytes) -> bytes:
        return vault.seal(settings, owner, vault.unseal(settings, owner, sealed))

    if isinstance(value, dict):
        return {name: again(bytes.fromhex(text)).hex() for name, text in value.items()}
    return again(value)
