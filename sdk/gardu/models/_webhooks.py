from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from gardu.models._base import Answer

DeliveryState = Literal["pending", "delivered", "failed"]


class Webhook(Answer):
    id: str
    url: str
    events: list[str]
    is_enabled: bool = Field(description="False once it has answered 410. Change it to go on.")
    created_at: datetime


class NewWebhook(Webhook):
    secret: str = Field(description="Shown only this once.")


class DeliveryTry(Answer):
    at: datetime
    status: int | None
    error: str | None


class Delivery(Answer):
    id: str = Field(description="Sent as `webhook-id`, the same in every try and replay.")
    webhook_id: str
    type: str
    payload: dict[str, Any]
    state: DeliveryState
    tries: list[DeliveryTry]
    next_try_at: datetime | None
    created_at: datetime
