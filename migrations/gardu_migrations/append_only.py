"""Makes the database itself refuse to edit a table of record."""

from alembic import op


def forbid_changes(table: str) -> None:
    _refuse(table, "UPDATE", "DELETE")


def _refuse(table: str, *changes: str) -> None:
    message = f"{table} is append-only"
    if op.get_bind().dialect.name == "sqlite":
        for change in map(str.lower, changes):
            op.execute(
                f"CREATE TRIGGER {table}_no_{change} BEFORE {change} ON {table} "
                f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
            )
        return
    op.execute(
        f"CREATE FUNCTION {table}_refuse() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN RAISE EXCEPTION '{message}'; END $$"
    )
    op.execute(
        f"CREATE TRIGGER {table}_no_change BEFORE {' OR '.join(changes)} OR TRUNCATE "
        f"ON {table} FOR EACH STATEMENT EXECUTE FUNCTION {table}_refuse()"
    )


def forbid_changes_until_erasure(table: str) -> None:
    """The rows of an erased organisation may be blanked, though still not deleted."""
    message = f"{table} is append-only"
    is_living = "NOT EXISTS (SELECT 1 FROM orgs WHERE id = OLD.org_id AND erased_at IS NOT NULL)"
    _refuse(table, "DELETE")
    if op.get_bind().dialect.name == "sqlite":
        op.execute(
            f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} WHEN {is_living} "
            f"BEGIN SELECT RAISE(ABORT, '{message}'); END"
        )
        return
    op.execute(
        f"CREATE FUNCTION {table}_refuse_living() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF {is_living} THEN RAISE EXCEPTION '{message}'; END IF; RETURN NEW; END $$"
    )
    op.execute(
        f"CREATE TRIGGER {table}_no_update BEFORE UPDATE ON {table} "
        f"FOR EACH ROW EXECUTE FUNCTION {table}_refuse_living()"
    )
