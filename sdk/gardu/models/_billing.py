from datetime import datetime
from typing import Literal

from pydantic import Field

from gardu.models._base import Answer, Reason

RefundState = Literal["paid", "pending", "approved", "declined"]


class RegionalPrice(Answer):
    price_idr_per_gpu_hour: int
    spot_price_idr_per_gpu_hour: int


class GpuType(RegionalPrice):
    """What the caller would pay now, after any discount and before PPN."""

    name: str
    discount_percent: float
    regions: dict[str, RegionalPrice] = Field(description="Those with a price of their own.")


class CpuPrice(Answer):
    """What the caller would pay now for a job with no GPU, after any discount and before PPN."""

    price_idr_per_cpu_hour: int | None = Field(description="Null if such jobs are not on offer.")
    price_idr_per_gib_hour: int | None = Field(description="Of memory.")


class Price(Answer):
    """One line of the price list's history, before any discount."""

    id: str
    gpu_type: str
    region: str | None = Field(description="Null for every region that has no price of its own.")
    starts_at: datetime
    state: Literal["scheduled", "current", "past"]
    price_idr_per_gpu_hour: int | None = Field(description="Null ends a region's own price.")
    spot_price_idr_per_gpu_hour: int | None = Field(description="Null follows the spot discount.")


class BillingTerms(Answer):
    discount_percent: float
    credit_limit_idr: int = Field(description="Before PPN. 0 is prepaid.")
    payment_days: int = Field(description="From a monthly invoice to its due date.")


class Wallet(Answer):
    balance_idr: int
    held_idr: int
    available_idr: int = Field(description="The balance and the unused credit limit, less holds.")
    promo_idr: int = Field(description="The part of the balance that is promotional credit.")
    credit_limit_idr: int
    credit_used_idr: int = Field(description="Not yet invoiced, or invoiced and not yet paid.")
    debt_idr: int = Field(description="Of payments that were reversed after they had been spent.")
    suspension: Reason | None
    spending_idr_per_hour: int = Field(description="Of the jobs and replicas that run now.")
    lasts_seconds: int | None = Field(description="Null if their own limits end them first.")


class WalletEntry(Answer):
    id: str
    at: datetime
    kind: str
    amount_idr: int = Field(description="Positive into the wallet, negative out of it.")
    promo_idr: int = Field(description="The part of the amount that is promotional credit.")
    balance_after_idr: int
    job_id: str | None
    note: str


class ExpiringCredit(Answer):
    entry_id: str
    left_idr: int
    expires_at: datetime


class Refund(Answer):
    id: str
    org_id: str
    job_id: str
    attempt_id: str
    cause: str
    seconds: int
    amount_idr: int = Field(description="What the lost time had cost.")
    paid_idr: int = Field(description="Less than the amount while an admin has yet to decide.")
    state: RefundState
    note: str
    created_at: datetime


class _Used(Answer):
    gpu_seconds: int
    gpu_hours: float
    cost_idr: int
    refunded_idr: int
    energy_kwh: float | None = Field(description="Of the GPUs that report power.")


class UsageGroup(_Used):
    key: str
    name: str | None = Field(description="Of a job or a member.")


class Usage(_Used):
    groups: list[UsageGroup]


class Budget(Answer):
    """For one month's job time. With neither a project nor a member, it is for everyone's."""

    id: str
    project: str | None
    member_id: str | None
    amount_idr: int
    alert_percents: list[int]
    hard_stop: bool
    spent_idr: int = Field(description="This month, less refunds.")


class BooksReport(Answer):
    wallets: int
    entries: int
    attempts: int
    differences: list[str]
