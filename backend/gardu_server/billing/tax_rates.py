"""Tax rates and thresholds, each with the date from which it holds."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field
from sqlalchemy import select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Moment, Rupiah
from gardu_server.billing.models import TaxRules
from gardu_server.core import leases, months
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller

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


def history(tx: Tx) -> Iterator[answers.TaxRules]:
    """Oldest first."""
    rules = BUILT_IN
    yield rules
    for row in tx.scalars(select(TaxRules).order_by(TaxRules.starts_at)).all():
        rules = rules.model_copy(update=row.changes | {"starts_at": row.starts_at})
        yield rules


def in_force(tx: Tx, at: datetime | None = None) -> answers.TaxRules:
    started = [rules for rules in history(tx) if rules.starts_at <= (at or tx.now)]
    return started[-1] if started else BUILT_IN


def change(tx: Tx, caller: Caller, wanted: RulesIn) -> answers.TaxRules:
    caller.require_admin()
    leases.lock(tx, "tax rules")
    starts_at = months.future_time(tx, "starts_at", wanted.starts_at)
    changes = wanted.model_dump(exclude={"starts_at"}, exclude_none=True)
    earlier = tx.get(TaxRules, starts_at)
    tx.merge(TaxRules(starts_at=starts_at, changes=(earlier.changes if earlier else {}) | changes))
    if any(rules.dpp_numerator > rules.dpp_denominator for rules in history(tx)):
        raise Invalid("dpp_numerator", Message("billing.dpp_above_whole"))
    audit.record(tx, caller.actor, "tax_rules.set", None, starts_at.isoformat(), **changes)
    return in_force(tx, starts_at)
