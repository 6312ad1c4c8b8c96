from gardu.models import Budget, Page
from gardu_server.accounts.access import May
from gardu_server.api.idempotency import Once
from gardu_server.api.routing import Paged, Server, Who, customer_router, page
from gardu_server.budgets import service

router = customer_router("billing")


@router.post("/budgets", status_code=201)
def create_budget(body: service.BudgetIn, caller: Who, once: Once) -> Budget:
    """What has been spent this month counts at once."""
    return once.run(Budget, body, lambda tx: service.create(tx, caller, body), May.PAY)


@router.get("/budgets")
def list_budgets(server: Server, caller: Who, window: Paged) -> Page[Budget]:
    with server.read() as tx:
        return page(service.list_own(tx, caller, window), Budget)


@router.put("/budgets/{budget_id}")
def update_budget(budget_id: str, body: service.LimitIn, server: Server, caller: Who) -> Budget:
    with server.write() as tx:
        return service.update(tx, caller, budget_id, body)


@router.delete("/budgets/{budget_id}")
def delete_budget(budget_id: str, server: Server, caller: Who) -> Budget:
    with server.write() as tx:
        return service.delete(tx, caller, budget_id)
