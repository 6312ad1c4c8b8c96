"""Counts what meters charge against budgets. Writers hold the organisation's lock."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import bindparam, select

from gardu.messages import Message
from gardu_server.billing.models import Budget
from gardu_server.core.months import month_of, this_month
from gardu_server.core.platform import Tx
from gardu_server.notifications import events

# With more left, a budget that is too small for one large job still has room for others.
_NEARLY_SPENT_PERCENT_LEFT = 10
_OF_ORG = select(Budget).filter_by(org_id=bindparam("org_id")).order_by(Budget.id)
_WITH_HARD_STOPS = (
    select(Budget.org_id)
    .where(Budget.org_id.in_(bindparam("org_ids", expanding=True)), Budget.hard_stop)
    .distinct()
)


def of_org(tx: Tx, org_id: str) -> Sequence[Budget]:
    return tx.scalars(_OF_ORG, {"org_id": org_id}).all()


def covering(tx: Tx, org_id: str, project: str, member_id: str) -> list[Budget]:
    return [budget for budget in of_org(tx, org_id) if budget.covers(project, member_id)]


def with_hard_stops(tx: Tx, org_ids: Collection[str]) -> Sequence[str]:
    return tx.rows(_WITH_HARD_STOPS, {"org_ids": list(org_ids)}).scalars().all()


def unspent_idr(tx: Tx, budget: Budget) -> int:
    return budget.amount_idr - budget.spent_in_idr(this_month(tx).name)


def add(tx: Tx, budgets: Sequence[Budget], amount_idr: int, at: datetime) -> None:
    """A refund is a negative amount."""
    for budget in budgets:
        month = month_of(at, tx.settings.time_zone).name
        if month > budget.month:
            budget.month, budget.spent_idr, budget.alerted_percent = month, 0, 0
        if month == budget.month:
            budget.spent_idr += amount_idr
            _alert_if_due(tx, budget)


def _alert_if_due(tx: Tx, budget: Budget) -> None:
    """Once a month for each percentage; of several that are passed at once, the highest."""
    passed = (p for p in budget.alert_percents if budget.spent_idr * 100 >= budget.amount_idr * p)
    _alert(tx, budget, max(passed, default=0))


def alert_used_up(tx: Tx, budget: Budget) -> None:
    """A hard stop acts before the last rupiah is spent, so spending alone never reaches 100%."""
    if 100 in budget.alert_percents:
        add(tx, [budget], 0, tx.now)  # The month may have turned since its last charge.
        _alert(tx, budget, 100)


def alert_if_too_low(tx: Tx, budgets: Sequence[Budget], hold_idr: int) -> None:
    """After a job that held so much: the next one like it would wait, or be refused."""
    for budget in budgets:
        left_idr = unspent_idr(tx, budget)
        is_nearly_spent = left_idr * 100 <= budget.amount_idr * _NEARLY_SPENT_PERCENT_LEFT
        if budget.hard_stop and is_nearly_spent and left_idr < hold_idr:
            alert_used_up(tx, budget)


def _alert(tx: Tx, budget: Budget, percent: int) -> None:
    if percent > budget.alerted_percent:
        budget.alerted_percent = percent
        facts = "id", "project", "member_id", "month", "amount_idr", "spent_idr", "hard_stop"
        data = {name: getattr(budget, name) for name in facts} | {"percent": percent}
        events.emit(tx, budget.org_id, events.Event.BUDGET_ALERT, data, member_id=budget.member_id)


def describe(budget: Budget) -> Message:
    project, member_id = budget.project, budget.member_id
    if project and member_id:
        return Message("billing.scope_project_and_member", project=project, member_id=member_id)
    if project:
        return Message("billing.scope_project", project=project)
    if member_id:
        return Message("billing.scope_member", member_id=member_id)
    return Message("billing.scope_organisation")
