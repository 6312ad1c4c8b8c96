from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, text

from gardu import GarduError, InputError
from gardu_server.core.leases import Lease
from gardu_server.core.settings import load_settings
from gardu_server.ops.schema import metadata, open_platform


def test_the_migrations_make_exactly_the_models(world):
    with world.platform.read() as tx:
        assert compare_metadata(MigrationContext.configure(tx.connection()), metadata()) == []
        # Alembic compares neither of these.
        found = inspect(tx.connection())
        for name, table in metadata().tables.items():
            checks = {c.name for c in table.constraints if isinstance(c, CheckConstraint)}
            assert {check["name"] for check in found.get_check_constraints(name)} == checks
            assert (
                found.get_pk_constraint(name)["constrained_columns"]
                == table.primary_key.columns.keys()
            )


def test_a_newer_schema_is_refused(world):
    world.write(lambda tx: tx.execute(text("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(GarduError, match="newer Gardu"):
        open_platform(world.platform.settings, migrate=True)


def test_a_lease_has_one_holder_and_a_stale_token_cannot_write(world):
    first, second = Lease("work", 10), Lease("work", 10)
    assert (first.lead(world.platform), second.lead(world.platform)) == (True, False)
    world.now += timedelta(seconds=10)
    assert (second.lead(world.platform), first.lead(world.platform)) == (True, False)
    assert (world.write(first.release), world.write(second.release)) == (False, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HOLD_SECONDS", "soon"),
        ("TIME_ZONE", "Mars/Olympus"),
        ("DATABASE_URL", "mysql://me:secret@db"),
        ("DATABASE_URL", "postgresql://me:pw@db:secret/gardu"),
        ("REDIS_URL", "redis://:secret/x@redis/0"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(monkeypatch, name, value):
    monkeypatch.setenv(f"GARDU_{name}", value)
    with pytest.raises(InputError, match=f"GARDU_{name}: ") as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)
