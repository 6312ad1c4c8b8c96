from datetime import datetime

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Json, Key, Table


class TopUp(Table):
    __tablename__ = "top_ups"
    __table_args__ = (Index(None, "org_id", "id"), Index(None, "state", "org_id"))

    id: Mapped[Key]  # Also its order id at the gateway.
    org_id: Mapped[str] = mapped_column(ForeignKey("orgs.id"))
    method: Mapped[str]
    levy: Mapped[Json]  # `tax.Levy`, fixed when it is made.
    state: Mapped[str]  # A paid one is shown as reversed once its sale is credited in full.
    reason: Mapped[str | None]  # Why it is unpaid, unless the customer cancelled it.
    # For a payment that did not match its order: the top-up that the gateway knows it under.
    order_id: Mapped[str | None] = mapped_column(index=True)
    sale_id: Mapped[str | None] = mapped_column(ForeignKey("sales.id"))
    payment_url: Mapped[str | None]
    created_at: Mapped[datetime]
    expires_at: Mapped[datetime | None]
    paid_at: Mapped[datetime | None]

    # The gateway is polled in case a notification is lost: less often as the last change recedes.
    news_at: Mapped[datetime]
    ask_at: Mapped[datetime | None] = mapped_column(index=True)


class Payment(Table):
    """A try at the gateway that succeeded. An order may have many that did not."""

    __tablename__ = "payments"

    transaction_id: Mapped[Key]
    top_up_id: Mapped[str] = mapped_column(ForeignKey("top_ups.id"), index=True)
    sale_id: Mapped[str | None] = mapped_column(ForeignKey("sales.id"))  # None if not sold.
