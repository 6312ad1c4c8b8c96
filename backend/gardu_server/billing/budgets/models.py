from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Budget(Table):
    __tablename__ = "budgets"

    id: Mapped[Key]
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"), index=True)
    project: Mapped[str | None]
    member_id: Mapped[str | None] = mapped_column(ForeignKey("members.id"))
    amount_idr: Mapped[int]
    alert_percents: Mapped[list[int]] = mapped_column(JSON)
    hard_stop: Mapped[bool]

    # A running total, since every meter asks at every step.
    month: Mapped[str]
    spent_idr: Mapped[int]
    alerted_percent: Mapped[int]

    def covers(self, project: str, member_id: str) -> bool:
        return self.project in (None, project) and self.member_id in (None, member_id)

    def spent_in_idr(self, month: str) -> int:
        return self.spent_idr if self.month == month else 0
