"""What Gardu needs of a payment gateway."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

from gardu.messages import Message, sentences
from gardu_server.core.errors import Unavailable

Channel = Literal["qris", "virtual_account", "e_wallet"]
# How a try can end unpaid. Only after `expired` is the page closed to another try.
Failure = Literal["denied", "failed", "cancelled", "expired"]


class GatewayUnavailable(Unavailable):
    def __init__(self, problem: Message) -> None:
        super().__init__(sentences(problem, Message("finance.gateway_advice")))


class Order(NamedTuple):
    id: str
    price_idr: int
    ppn_idr: int
    channels: Collection[Channel]
    created_at: datetime
    expires_at: datetime


class Notice(NamedTuple):
    """Only a reason to poll the gateway: nothing in a notification is acted on."""

    order_id: str
    transaction_id: str | None


class Status(NamedTuple):
    order_id: str
    transaction_id: str
    gross_idr: int | None  # None if it is not whole rupiah.
    outcome: Literal["paid", "waiting"] | Failure
    returned_idr: int = 0  # Of a paid one, in all.

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("paid", "waiting")


class Gateway(Protocol):
    """`checkout` and `status` raise GatewayUnavailable when they get no clear answer."""

    is_sandbox: bool  # Its payments move no real money.

    def checkout(self, order: Order) -> str:
        """The URL of the page on which to pay."""

    def verify(self, notification: Mapping[str, object]) -> Notice | None:
        """None if it is not the gateway's."""

    def status(self, order_or_transaction_id: str) -> Status | None:
        """Of an order, its latest try. None if no payment has been begun."""
