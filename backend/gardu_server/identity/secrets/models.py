from datetime import datetime

from sqlalchemy import ForeignKey, LargeBinary
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Secret(Table):
    __tablename__ = "secrets"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    name: Mapped[Key]
    sealed: Mapped[bytes] = mapped_column(LargeBinary)
    updated_at: Mapped[datetime]
