"""Volumes hold folders, links, modes and times. Outputs become volumes. Small chunks get packs."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_TIME = sa.DateTime(timezone=True)
_NEVER = 2**62  # In place of the version that removes a file which is still there.
_FILES = sa.table(
    "volume_files",
    *map(sa.column, ("volume_id", "path", "born", "died", "size_bytes", "kind", "mode")),
    *map(sa.column, ("modified_ns", "attempt", "output_id")),
    sa.column("chunks", sa.JSON()),
    sa.column("updated_at", _TIME),
    sa.column("expires_at", _TIME),
)


def _number(name: str, **options: Any) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger(), nullable=False, **options)


def _flag(name: str, **options: Any) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false(), **options)


def upgrade() -> None:
    _extend_files()
    _add_packs()
    _add_mirrors()
    volume_ids = op.get_bind().scalars(sa.text("SELECT DISTINCT volume_id FROM volume_files")).all()
    for volume_id in volume_ids:
        _add_folders(volume_id)
    _convert_outputs()


def _extend_files() -> None:
    for name in "folders", "forgotten_version", "flush_number":
        op.add_column("volumes", _number(name, server_default="0"))
    op.add_column("volumes", _flag("needs_release", index=True))
    op.add_column("volumes", sa.Column("outputs_job_id", sa.Text(), index=True, unique=True))
    op.add_column("spaces", _flag("holds_outputs"))
    op.add_column(
        "volume_files", sa.Column("kind", sa.Text(), nullable=False, server_default="file")
    )
    op.add_column("volume_files", _number("mode", server_default=str(0o644)))
    op.add_column("volume_files", _number("modified_ns", server_default="0"))
    op.add_column("volume_files", sa.Column("attempt", sa.BigInteger()))
    for name in "target", "stamp", "writer", "job_id", "output_id", "sha256":
        op.add_column("volume_files", sa.Column(name, sa.Text()))
    seconds = "CAST(strftime('%s', updated_at) AS INTEGER)"
    op.drop_index("ix_volume_files_volume_id_died", "volume_files")
    if op.get_bind().dialect.name == "postgresql":
        seconds = "CAST(floor(extract(epoch FROM updated_at)) AS BIGINT)"
        op.execute('ALTER TABLE volume_files ALTER path TYPE text COLLATE "C"')
    op.execute(
        f"UPDATE volume_files SET modified_ns = {seconds} * 1000000000, "
        f"mode = CASE WHEN is_executable THEN {0o755} ELSE {0o644} END"
    )
    op.execute("ALTER TABLE volume_files DROP COLUMN is_executable")
    for version in "born", "died":
        name = f"ix_volume_files_volume_id_{version}_path"
        op.create_index(name, "volume_files", ["volume_id", version, "path"])
    is_output = sa.text("output_id IS NOT NULL")
    where: dict[str, Any] = {"sqlite_where": is_output, "postgresql_where": is_output}
    op.create_index(
        "ix_volume_files_output_id", "volume_files", ["output_id"], unique=False, **where
    )


def _add_packs() -> None:
    op.create_table(
        "packs",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("space_id", sa.Text(), sa.ForeignKey("spaces.id"), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        _number("size_bytes"),
        sa.Column("review_at", _TIME, index=True),
    )
    op.add_column("chunks", sa.Column("pack_id", sa.Text(), index=True))
    op.add_column("chunks", sa.Column("pack_offset", sa.BigInteger()))


def _add_mirrors() -> None:
    op.create_table(
        "mirrors",
        sa.Column("subject_id", sa.Text(), primary_key=True),
        sa.Column("mount_id", sa.Text(), primary_key=True),
        sa.Column("org_id", sa.Text(), sa.ForeignKey("orgs.id"), nullable=False, index=True),
        _number("request_number"),
        _flag("needs_node", index=True),
        _flag("needs_scan"),
        _flag("is_deleted"),
    )
    op.create_table(
        "volume_writers",
        sa.Column("volume_id", sa.Text(), sa.ForeignKey("volumes.id"), primary_key=True),
        sa.Column("attempt_id", sa.Text(), primary_key=True, index=True),
        sa.Column("node_id", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("mount_id", sa.Text()),
        _number("flush_number"),
    )
    # Checkpoints on a mount count again once a node has uploaded them.
    op.execute(
        "INSERT INTO mirrors "
        "(subject_id, mount_id, org_id, request_number, needs_node, needs_scan, is_deleted) "
        "SELECT job_id, mount_id, org_id, 0, needs_node OR NOT is_deleted, true, is_deleted "
        "FROM mounted_checkpoints"
    )
    op.execute(
        "UPDATE storage_allowances SET stored_bytes = stored_bytes - "
        "(SELECT coalesce(sum(size_bytes), 0) FROM mounted_checkpoints "
        "WHERE org_id = storage_allowances.org_id) WHERE kind = 'checkpoints'"
    )
    op.drop_table("mounted_checkpoints")
    op.execute("ALTER TABLE attempts DROP COLUMN checkpoints_bytes")


def _folders_above(path: str) -> list[str]:
    return [path[:place] for place, letter in enumerate(path) if letter == "/"]


def _row(volume_id: str, path: str, at: datetime, **columns: Any) -> dict[str, Any]:
    """A folder's, but for the columns that are given."""
    modified_ns = int(at.replace(tzinfo=at.tzinfo or UTC).timestamp()) * 10**9
    row = {"volume_id": volume_id, "path": path, "updated_at": at, "modified_ns": modified_ns}
    row |= {"kind": "folder", "mode": 0o755, "size_bytes": 0, "chunks": [], "born": 1}
    return row | {"died": None, "attempt": None, "output_id": None} | columns


def _add_folders(volume_id: str) -> None:
    """A folder is in each version that has a file in it."""
    query = sa.select(_FILES.c.path, _FILES.c.born, _FILES.c.died, _FILES.c.updated_at)
    query = query.where(_FILES.c.volume_id == volume_id).order_by(_FILES.c.born)
    lives: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for path, born, died, updated_at in op.get_bind().execute(query).all():
        for folder in _folders_above(path):
            its = lives[folder]
            if its and born <= its[-1]["died"]:
                its[-1]["died"] = max(its[-1]["died"], died or _NEVER)
            else:
                its.append(_row(volume_id, folder, updated_at, born=born, died=died or _NEVER))
    rows = [row for its in lives.values() for row in its]
    for row in rows:
        row["died"] = None if row["died"] == _NEVER else row["died"]
    _insert(_FILES, rows)
    folders = sum(row["died"] is None for row in rows)
    change = sa.text("UPDATE volumes SET folders = :folders WHERE id = :id")
    op.get_bind().execute(change, {"folders": folders, "id": volume_id})


def _insert(table: sa.TableClause, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        op.get_bind().execute(sa.insert(table), rows)


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns))


def _id(prefix: str, *parts: object) -> str:
    return f"{prefix}_{hashlib.sha256(repr(parts).encode()).hexdigest()[:24]}"


def _convert_outputs() -> None:
    """No object moves: each is one chunk, of any size, with an empty `object_id`."""
    bind = op.get_bind()
    jobs = sa.text(
        "SELECT id, org_id, created_at FROM jobs WHERE id IN (SELECT job_id FROM outputs)"
    ).columns(created_at=_TIME)
    for job_id, org_id, created_at in bind.execute(jobs).all():
        own = sa.text("SELECT * FROM outputs WHERE job_id = :id ORDER BY id")
        _convert_job(job_id, org_id, created_at, bind.execute(own, {"id": job_id}).all())
    op.execute(
        "UPDATE spaces SET stored_bytes = "
        "(SELECT coalesce(sum(size_bytes), 0) FROM chunks WHERE space_id = spaces.id) "
        "WHERE holds_outputs"
    )
    op.drop_table("output_totals")
    op.drop_table("outputs")


def _convert_job(job_id: str, org_id: str, at: datetime, outputs: Sequence[Any]) -> None:
    volume_id, store = _id("vol", job_id), outputs[0].store  # A job's region never changes.
    space_id = _space(org_id, store)
    rows = {}
    for output in outputs:
        part = "work" if output.is_from_job_folder else "output"
        path = f"{output.node_rank}/{part}/{output.path}"
        facts = {"size_bytes": output.size_bytes, "attempt": output.attempt, "output_id": output.id}
        chunks = [output.sha256] if output.size_bytes else []
        rows[path] = _row(volume_id, path, at, kind="file", mode=0o644, chunks=chunks, **facts)
    folders = {folder for path in rows for folder in _folders_above(path)} - rows.keys()
    volume = {"id": volume_id, "org_id": org_id, "space_id": space_id, "outputs_job_id": job_id}
    volume["region"] = store or ""
    totals = {"version": 1, "files": len(rows), "folders": len(folders)}
    totals["size_bytes"] = sum(output.size_bytes for output in outputs)
    table = _table("volumes", *volume, *totals)
    table.append_column(sa.column("created_at", _TIME))
    _insert(table, [{**volume, **totals, "created_at": at}])
    _insert(_FILES, [*rows.values(), *(_row(volume_id, folder, at) for folder in folders)])
    _count_chunks(space_id, ((one.sha256, one.size_bytes) for one in outputs if one.size_bytes))


def _space(org_id: str, store: str | None) -> str:
    space_id = _id("spc", org_id, store)
    op.get_bind().execute(
        sa.text(
            "INSERT INTO spaces "
            "(id, org_id, region, store, is_billed, holds_outputs, stored_bytes, unfinished_bytes) "
            "VALUES (:id, :org_id, :region, :store, false, true, 0, 0) ON CONFLICT DO NOTHING"
        ),
        {"id": space_id, "org_id": org_id, "region": store or "", "store": store},
    )
    return space_id


def _count_chunks(space_id: str, used: Iterable[tuple[str, int]]) -> None:
    rows = [
        {"space_id": space_id, "sha256": sha256, "size_bytes": size_bytes, "uses": uses}
        for (sha256, size_bytes), uses in Counter(used).items()
    ]
    count = sa.text(
        "INSERT INTO chunks (space_id, sha256, object_id, size_bytes, state, uses) "
        "VALUES (:space_id, :sha256, '', :size_bytes, 'kept', :uses) "
        "ON CONFLICT (space_id, sha256) DO UPDATE SET uses = chunks.uses + excluded.uses"
    )
    if rows:
        op.get_bind().execute(count, rows)
