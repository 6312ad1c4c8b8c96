from gardu.models import Budget, Page
from gardu_server.billing.budgets import service
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission

router = customer_router("billing")


@router.post("/budgets", status_code=201)
def create_budget(
    body: service.BudgetIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Budget:
    """What has been spent this month counts at once."""
    return idempotency.run(
        Budget, body, lambda tx: service.create(tx, caller, body), Permission.PAY
    )


@router.get("/budgets")
def list_budgets(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Budget]:
    with platform.read() as tx:
        return page(service.list_own(tx, caller, paging), Budget)


@router.put("/budgets/{budget_id}")
def update_budget(
    budget_id: str, body: service.LimitIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Budget:
    with platform.write() as tx:
        return service.update(tx, caller, budget_id, body)


@router.delete("/budgets/{budget_id}")
def delete_budget(budget_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Budget:
    with platform.write() as tx:
        return service.delete(tx, caller, budget_id)
