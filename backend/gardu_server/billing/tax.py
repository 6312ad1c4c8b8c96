"""PPN, PPh 23 and meterai: the arithmetic on whole rupiah, and the rates over time."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import Field
from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.models import BuyerType
from gardu.spec.fields import Count, Input, Moment, Rupiah
from gardu_server.billing.models import TaxRules
from gardu_server.core import leases, months
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

_COLLECTOR_CODES = {"government": "02", "collector": "03"}
BUILT_IN = answers.TaxRules(
    starts_at=datetime(2024, 12, 31, 17, tzinfo=UTC),  # PMK 131/2024, from 2025 in Jakarta.
    ppn_percent=12,
    dpp_numerator=11,
    dpp_denominator=12,
    pph23_percent=2,
    meterai_idr=10_000,
    meterai_above_idr=5_000_000,
    qris_limit_idr=10_000_000,
)
_Percent = Annotated[Count, Field(le=100)]
_Term = Annotated[Count, Field(ge=1, le=1000)]


def share_idr(amount_idr: int, numerator: int, denominator: int) -> int:
    """Rounded half up, as PER-11/PJ/2025 has it."""
    return (2 * amount_idr * numerator + denominator) // (2 * denominator)


@dataclass(frozen=True)
class Levy:
    """A price with the rates that it was sold at. A seller who is no PKP has no `tax_code`."""

    price_idr: int
    tax_code: str | None
    ppn_percent: int
    dpp_numerator: int
    dpp_denominator: int

    @property
    def dpp_idr(self) -> int:
        dpp_idr = share_idr(self.price_idr, self.dpp_numerator, self.dpp_denominator)
        return dpp_idr if self.tax_code else 0

    @property
    def ppn_idr(self) -> int:
        return share_idr(self.dpp_idr, self.ppn_percent, 100)

    @property
    def total_idr(self) -> int:
        return self.price_idr + self.ppn_idr

    @property
    def collected_idr(self) -> int:
        """The PPN that the buyer pays to the state itself."""
        return self.ppn_idr if self.tax_code in _COLLECTOR_CODES.values() else 0

    @property
    def payable_idr(self) -> int:
        return self.total_idr - self.collected_idr

    def on(self, price_idr: int) -> Self:
        return replace(self, price_idr=price_idr)

    def price_within_idr(self, total_idr: int) -> int:
        """The highest price, up to this one, whose total is no more than that."""
        prices_idr = range(1, self.price_idr + 1)
        return bisect_right(prices_idr, total_idr, key=lambda idr: self.on(idr).total_idr)


def levy(price_idr: int, rules: answers.TaxRules, buyer_type: BuyerType, *, is_pkp: bool) -> Levy:
    usual_code = "01" if rules.dpp_numerator == rules.dpp_denominator else "04"
    code = _COLLECTOR_CODES.get(buyer_type, usual_code) if is_pkp else None
    return Levy(price_idr, code, rules.ppn_percent, rules.dpp_numerator, rules.dpp_denominator)


def splits(due: Levy, rules: answers.TaxRules) -> dict[int, tuple[int, int]]:
    """What may arrive for an invoice, each with the PPh 23 withheld and the PPN collected."""
    rounded_idr = share_idr(due.price_idr, rules.pph23_percent, 100)
    # Buyers round the withholding down as well as half up. Of equal sums, the last here wins.
    return {
        due.total_idr - withheld_idr - collected_idr: (withheld_idr, collected_idr)
        for collected_idr in (0, due.collected_idr)
        for withheld_idr in (due.price_idr * rules.pph23_percent // 100, rounded_idr, 0)
    }


def meterai_idr(total_idr: int, rules: answers.TaxRules) -> int:
    return rules.meterai_idr if total_idr > rules.meterai_above_idr else 0


class RulesIn(Input):
    """What is left out stays as it is at that time."""

    starts_at: Moment | None = Field(None, description="By default, now.")
    ppn_percent: _Percent | None = None
    dpp_numerator: _Term | None = None
    dpp_denominator: _Term | None = None
    pph23_percent: Annotated[Count, Field(le=50)] | None = None
    meterai_idr: Rupiah | None = None
    meterai_above_idr: Rupiah | None = None
    qris_limit_idr: Rupiah | None = None


def rules_history(tx: Tx) -> Iterator[answers.TaxRules]:
    """Oldest first."""
    rules = BUILT_IN
    yield rules
    for row in tx.scalars(select(TaxRules).order_by(TaxRules.starts_at)).all():
        rules = rules.model_copy(update=row.changes | {"starts_at": row.starts_at})
        yield rules


def rules_in_force(tx: Tx, at: datetime | None = None) -> answers.TaxRules:
    started = [rules for rules in rules_history(tx) if rules.starts_at <= (at or tx.now)]
    return started[-1] if started else BUILT_IN


def change_rules(tx: Tx, caller: Caller, wanted: RulesIn) -> answers.TaxRules:
    caller.require_admin()
    leases.lock(tx, "tax rules")
    starts_at = months.future_time(tx, "starts_at", wanted.starts_at)
    changes = wanted.model_dump(exclude={"starts_at"}, exclude_none=True)
    earlier = tx.get(TaxRules, starts_at)
    tx.merge(TaxRules(starts_at=starts_at, changes=(earlier.changes if earlier else {}) | changes))
    if any(rules.dpp_numerator > rules.dpp_denominator for rules in rules_history(tx)):
        raise Invalid("dpp_numerator", Message("billing.dpp_above_whole"))
    audit.record(tx, caller.actor, "tax_rules.set", None, starts_at.isoformat(), **changes)
    return rules_in_force(tx, starts_at)
