from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Table


class TaxRules(Table):
    """They hold until later ones start."""

    __tablename__ = "tax_rules"

    starts_at: Mapped[datetime] = mapped_column(primary_key=True)
    changes: Mapped[Json]  # Only what differs, so that earlier changes carry through.
