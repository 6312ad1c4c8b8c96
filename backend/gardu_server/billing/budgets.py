"""Creates, changes and lists an organisation's budgets."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.fields import Count, Input, Name, Rupiah, Slug, listed
from gardu_server.billing.metering import meters, spending, usage
from gardu_server.billing.models import Budget
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, QuotaExceeded
from gardu_server.core.ids import new_id
from gardu_server.core.months import this_month
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, Permission, get_scoped, lock_org, scoped

MAX_BUDGETS = 200  # Of one organisation.
_Percents = list[Annotated[Count, Field(ge=1, le=1000)]]


class LimitIn(Input):
    amount_idr: Annotated[Rupiah, Field(ge=1)]
    alert_percents: Annotated[_Percents, Field(max_length=10), BeforeValidator(listed)] = Field(
        [50, 80, 100]
    )
    hard_stop: bool = Field(False, description="Stop jobs, as an empty wallet would.")


class BudgetIn(LimitIn):
    project: Slug | None = None
    member_id: Name | None = None


def create(tx: Tx, caller: Caller, wanted: BudgetIn) -> answers.Budget:
    org_id = lock_org(tx, caller.require(Permission.PAY))
    project = wanted.project and accounts.project_name(tx, org_id, wanted.project)
    if wanted.member_id:
        accounts.require_member(tx, org_id, wanted.member_id)
    others = spending.of_org(tx, org_id)
    for other in others:
        if (other.project, other.member_id) == (project, wanted.member_id):
            scope = spending.describe(other)
            raise Conflict(Message("billing.budget_exists", scope=scope, id=other.id))
    if len(others) >= MAX_BUDGETS:
        raise QuotaExceeded(Message("billing.too_many_budgets", limit=MAX_BUDGETS))
    month = this_month(tx)
    budget = Budget(
        id=new_id("bud"),
        org_id=org_id,
        project=project,
        member_id=wanted.member_id,
        month=month.name,
        spent_idr=usage.spent_idr(tx, org_id, month, project, wanted.member_id),
    )
    return _set(tx, caller, budget, wanted)


def update(tx: Tx, caller: Caller, budget_id: str, limit: LimitIn) -> answers.Budget:
    return _set(tx, caller, _get_for_update(tx, caller, budget_id), limit)


def delete(tx: Tx, caller: Caller, budget_id: str) -> answers.Budget:
    budget = _get_for_update(tx, caller, budget_id)
    tx.delete(budget)
    audit.record(tx, caller.actor, "budget.deleted", budget.org_id, budget.id)
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS)
    return _view(tx, budget)


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Budget]:
    rows = paginate(tx, scoped(Budget, caller.require(Permission.SEE_ACCOUNT)), Budget.id, paging)
    return Rows([_view(tx, budget) for budget in rows.items], rows.next_cursor)


def _get_for_update(tx: Tx, caller: Caller, budget_id: str) -> Budget:
    org_id = lock_org(tx, caller.require(Permission.PAY))
    return get_scoped(tx, Budget, org_id, Message("billing.noun_budget"), id=budget_id)


def _set(tx: Tx, caller: Caller, budget: Budget, limit: LimitIn) -> answers.Budget:
    if limit.amount_idr != budget.amount_idr:
        budget.alerted_percent = 0
    budget.amount_idr, budget.hard_stop = limit.amount_idr, limit.hard_stop
    budget.alert_percents = sorted(set(limit.alert_percents))
    tx.add(budget)
    spending.add(tx, [budget], 0, tx.now)
    view = _view(tx, budget)
    facts = view.model_dump(exclude={"id", "spent_idr"})
    audit.record(tx, caller.actor, "budget.set", budget.org_id, budget.id, **facts)
    meters.recheck_limits(tx, budget.org_id)
    tx.wake(bus.SCHEDULER, bus.ENDPOINTS)
    return view


def _view(tx: Tx, budget: Budget) -> answers.Budget:
    view = answers.Budget.model_validate(budget)
    view.spent_idr = budget.spent_in_idr(this_month(tx).name)
    return view
