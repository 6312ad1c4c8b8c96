"""Reasons are stored as a code and parameters. The English text that is there stays as it is."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

# By table.
_COLUMNS: dict[str, list[str]] = {
    # Jobs.
    # Billing and finance.
    # The fleet and storage.
    # Serving.
}


def upgrade() -> None:
    for table_name, names in _COLUMNS.items():
        for name in names:
            column = sa.column(name, sa.Text())
            with_text = sa.table(table_name, column).update().where(column.is_not(None))
            op.execute(with_text.values({name: _verbatim(column)}))


def _verbatim(text: sa.ColumnClause[str]) -> sa.ColumnElement[str]:
    quote = sa.func.json_quote if op.get_bind().dialect.name == "sqlite" else sa.func.to_json
    quoted = sa.cast(quote(text), sa.Text())
    return '{"code": "common.verbatim", "params": {"text": ' + quoted + "}}"
