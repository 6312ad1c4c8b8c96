from datetime import date, datetime
from typing import Literal

from pydantic import Field

from gardu.messages import Language as Language
from gardu.models._base import Answer
from gardu.models._billing import UsageGroup

BuyerType = Literal["regular", "government", "collector"]
PaymentMethod = Literal["bank_transfer", "gateway", "qris", "virtual_account", "e_wallet"]
TopUpState = Literal["pending", "paid", "cancelled", "expired", "reversed"]
DocumentKind = Literal["invoice", "receipt", "credit_note"]


class Party(Answer):
    name: str
    address: str = ""
    email: str | None = None
    npwp: str | None = None
    nik: str | None = None
    nitku: str | None = None


class BillingProfile(Party):
    buyer_type: BuyerType
    language: Language
    warnings: list[str] = Field(description="Numbers that look mistyped. They are kept.")


class TaxRules(Answer):
    starts_at: datetime
    ppn_percent: int
    dpp_numerator: int
    dpp_denominator: int
    pph23_percent: int
    meterai_idr: int
    meterai_above_idr: int
    qris_limit_idr: int


class TopUp(Answer):
    id: str
    org_id: str
    state: TopUpState
    reason: str | None = Field(
        None,
        description="Why the gateway left it unpaid: `no_page`, `denied`, `failed`, `cancelled`, "
        "`expired` or `other_amount`.",
    )
    method: PaymentMethod
    amount_idr: int = Field(description="What the wallet gets.")
    dpp_idr: int
    ppn_idr: int
    total_idr: int
    payable_idr: int = Field(description="The total, less PPN that the buyer collects itself.")
    payment_url: str | None = Field(description="The gateway's page, while it takes a try.")
    bank_account: str | None = Field(description="For a transfer.")
    transfer_note: str = Field(description="To put in the transfer's note, which banks keep short.")
    reversed_idr: int = Field(description="Of the amount.")
    invoice_id: str | None
    created_at: datetime
    expires_at: datetime | None
    paid_at: datetime | None


class Settlement(Answer):
    """How a total was paid. The three amounts add up to it."""

    channel: Literal["bank", "gateway"]
    received_idr: int
    withheld_idr: int = Field(description="PPh 23.")
    collected_idr: int = Field(description="PPN that the buyer pays to the state itself.")
    reference: str
    withholding_slip: str


class Document(Answer):
    """Only `state`, `owed_idr` and `withholding_slip` ever change."""

    id: str
    org_id: str
    kind: DocumentKind
    number: str
    issued_at: datetime
    due_on: date | None
    top_up_id: str | None
    month: str | None = Field(description="Of a postpaid invoice.")
    refers_to: str | None = Field(description="The invoice that it settles, corrects or replaces.")
    seller: Party
    buyer: Party
    price_idr: int
    dpp_idr: int
    ppn_idr: int
    total_idr: int
    tax_code: str | None = Field(description="Coretax's transaction code. Null without PPN.")
    settlement: Settlement | None = Field(description="Of a receipt.")
    note: str
    state: Literal["unpaid", "overdue", "paid", "cancelled"] | None = Field(
        description="Of an invoice."
    )
    owed_idr: int
    withholding_slip: str | None = Field(
        None,
        description="Of an invoice or a receipt: the PPh 23 slip's number, even one that came "
        "later. Empty while it is awaited, and null if nothing was withheld.",
    )


class Statement(Answer):
    """opening + top_ups + credits + drawn + refunds − usage − deductions = closing."""

    month: str
    starts_at: datetime
    ends_at: datetime
    is_final: bool
    opening_balance_idr: int
    top_ups_idr: int
    credits_idr: int = Field(description="Promotional.")
    drawn_idr: int = Field(description="On the credit limit.")
    refunds_idr: int
    usage_idr: int = Field(description="Job time, reservations, storage and tokens.")
    deductions_idr: int = Field(description="Reversals, expired credit and repayments.")
    closing_balance_idr: int
    by_kind_idr: dict[str, int] = Field(description="The wallet's entries, summed with their sign.")
    by_gpu_type: list[UsageGroup]
    by_project: list[UsageGroup]
    invoice_id: str | None


class AccountLine(Answer):
    """Debit balances are positive, and credit balances negative."""

    account: str
    opening_idr: int
    debit_idr: int
    credit_idr: int
    closing_idr: int


class Utilisation(Answer):
    gpu_type: str
    used_gpu_hours: float
    fleet_gpu_hours: float
    percent: float | None


class FinanceReport(Answer):
    """Flows are of the month, and balances at its end."""

    month: str
    revenue_idr: int = Field(
        description="What was earned: charges, less reservations deferred, refunds, write-offs "
        "and promotions."
    )
    charges_by_kind_idr: dict[str, int]
    reservations_deferred_idr: int = Field(
        0, description="The growth of unearned reservations. Negative as their time passes."
    )
    refunds_idr: int = Field(description="With credit notes on postpaid invoices.")
    written_off_idr: int
    promo_spent_idr: int
    deferred_revenue_idr: int = Field(description="Paid money that is still in wallets.")
    unearned_reservations_idr: int = Field(description="Charged for time that is yet to come.")
    promo_outstanding_idr: int
    receivable_idr: int = Field(description="Unpaid invoices, uninvoiced use and debts.")
    ppn_owed_idr: int = Field(description="Less credit notes, and what buyers collect themselves.")
    pph23_withheld_idr: int
    utilisation: list[Utilisation]
    trial_balance: list[AccountLine]
