import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, text

from gardu import GarduError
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
