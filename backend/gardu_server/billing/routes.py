from typing import Annotated

from fastapi import Path
from pydantic import Field

from gardu.messages import verbatim
from gardu.models import (
    BillingTerms,
    Budget,
    CpuPrice,
    ExpiringCredit,
    GpuType,
    Page,
    Price,
    QuotaRequest,
    Refund,
    RefundState,
    Wallet,
    WalletEntry,
)
from gardu.spec.fields import Input, Moment, Note, Rupiah, Slug
from gardu_server.billing import (
    account_status,
    budgets,
    cpu_prices,
    credits,
    ledger,
    prices,
    quota_requests,
)
from gardu_server.billing.metering import refunds
from gardu_server.billing.prices import PriceIn
from gardu_server.billing.quota_requests import DecisionIn
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin

router = customer_router("billing")
quota_router = customer_router("quotas")
admin = admin_router()
ROUTERS = router, quota_router, admin


class NoteIn(Input):
    note: Note = ""


class CreditIn(NoteIn):
    amount_idr: Annotated[Rupiah, Field(ge=1)]
    expires_at: Moment | None = Field(None, description="With no zone, in the operator's.")


@router.get("/wallet")
def get_wallet(platform: CurrentPlatform, caller: CurrentCaller) -> Wallet:
    with platform.read() as tx:
        return account_status.wallet_view(tx, caller.require(Permission.SEE_ACCOUNT))


@router.get("/wallet/entries")
def list_wallet_entries(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[WalletEntry]:
    """Newest first. The amounts sum to the balance."""
    with platform.read() as tx:
        return page(ledger.list_entries(tx, caller, paging), WalletEntry)


@router.get("/wallet/expiring-credits")
def list_expiring_credits(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[ExpiringCredit]:
    with platform.read() as tx:
        return page(credits.list_expiring(tx, caller, paging), ExpiringCredit)


@router.get("/gpu-types")
def list_gpu_types(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[GpuType]:
    with platform.read() as tx:
        return page(prices.list_gpu_types(tx, caller.org_id, paging), GpuType)


@router.get("/cpu-price")
def get_cpu_price(platform: CurrentPlatform, caller: CurrentCaller) -> CpuPrice:
    """Of a job with `gpus_per_node: 0`."""
    with platform.read() as tx:
        return cpu_prices.current(tx, caller.org_id)


@router.get("/prices")
def list_prices(
    platform: CurrentPlatform, paging: Paging, gpu_type: Slug | None = None
) -> Page[Price]:
    """Past, current and scheduled list prices, the last to be set first."""
    with platform.read() as tx:
        return page(prices.list_history(tx, gpu_type, paging), Price)


@router.post("/budgets", status_code=201)
def create_budget(
    body: budgets.BudgetIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Budget:
    """What has been spent this month counts at once."""
    return idempotency.run(
        Budget, body, lambda tx: budgets.create(tx, caller, body), Permission.PAY
    )


@router.get("/budgets")
def list_budgets(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Budget]:
    with platform.read() as tx:
        return page(budgets.list_own(tx, caller, paging), Budget)


@router.put("/budgets/{budget_id}")
def update_budget(
    budget_id: str, body: budgets.LimitIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Budget:
    with platform.write() as tx:
        return budgets.update(tx, caller, budget_id, body)


@router.delete("/budgets/{budget_id}")
def delete_budget(budget_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Budget:
    with platform.write() as tx:
        return budgets.delete(tx, caller, budget_id)


@router.get("/refunds")
def list_refunds(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Refund]:
    with platform.read() as tx:
        return page(refunds.list_own(tx, caller, paging), Refund)


@admin.get("/refunds")
def list_all_refunds(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    paging: Paging,
    state: RefundState | None = None,
) -> Page[Refund]:
    with platform.read() as tx:
        return page(refunds.list_all(tx, caller, state, paging), Refund)


@admin.post("/refunds/{refund_id}/decision")
def decide_refund(
    refund_id: str, body: DecisionIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Refund:
    """Pay or decline the part of a refund that was past the daily cap. Safe to repeat."""
    return idempotency.run(
        Refund, body, lambda tx: refunds.decide(tx, caller, refund_id, body.approve, body.note)
    )


@admin.get("/orgs/{org_id}/wallet")
def get_org_wallet(org_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Wallet:
    with platform.read() as tx:
        return account_status.wallet_view(tx, org_for_admin(tx, caller, org_id))


@admin.post("/orgs/{org_id}/credits", status_code=201)
def credit_wallet(
    org_id: str, body: CreditIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> WalletEntry:
    """Give promotional credit. Money that a customer has paid comes in as a top-up."""
    return idempotency.run(
        WalletEntry,
        body,
        lambda tx: credits.grant(tx, caller, org_id, body.amount_idr, body.note, body.expires_at),
    )


@admin.post("/orgs/{org_id}/credits/{entry_id}/reverse", status_code=201)
def reverse_credit(
    org_id: str, entry_id: str, body: NoteIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> WalletEntry:
    """Take back a mistaken credit with an opposite entry. Safe to repeat."""
    return idempotency.run(
        WalletEntry, body, lambda tx: credits.reverse(tx, caller, org_id, entry_id, body.note)
    )


@admin.get("/orgs/{org_id}/terms")
def get_terms(org_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> BillingTerms:
    with platform.read() as tx:
        return account_status.terms_of(tx, org_for_admin(tx, caller, org_id))


@admin.put("/orgs/{org_id}/terms")
def set_terms(
    org_id: str, body: account_status.TermsIn, platform: CurrentPlatform, caller: CurrentCaller
) -> BillingTerms:
    """Replace the discount and the credit limit. Jobs already submitted keep their price."""
    with platform.write() as tx:
        return account_status.set_terms(tx, caller, org_id, body)


@admin.put("/orgs/{org_id}/suspension")
def suspend_org(
    org_id: str, body: NoteIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Wallet:
    """Stop its jobs gracefully, and let it start nothing. It can still read, download and pay."""
    with platform.write() as tx:
        return account_status.set_suspension(tx, caller, org_id, verbatim(body.note))


@admin.delete("/orgs/{org_id}/suspension")
def resume_org(org_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Wallet:
    """Lift an admin's suspension. One for a debt stays until that is paid or forgiven."""
    with platform.write() as tx:
        return account_status.set_suspension(tx, caller, org_id, None)


@admin.post("/orgs/{org_id}/debt/forgive")
def forgive_debt(
    org_id: str, body: NoteIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Wallet:
    """Write off what a reversed payment has left owing."""
    return idempotency.run(
        Wallet, body, lambda tx: account_status.forgive_debt(tx, caller, org_id, body.note)
    )


@admin.put("/gpu-types/{name}/price")
def set_price(
    name: Annotated[Slug, Path()], body: PriceIn, platform: CurrentPlatform, caller: CurrentCaller
) -> GpuType:
    """From now on. Jobs already submitted keep their price."""
    with platform.write() as tx:
        return prices.set_price(
            tx, caller, name, body.price_idr_per_gpu_hour, body.spot_price_idr_per_gpu_hour
        )


@admin.put("/cpu-price")
def set_cpu_price(
    body: cpu_prices.CpuPriceIn, platform: CurrentPlatform, caller: CurrentCaller
) -> CpuPrice:
    """Offer jobs with no GPU, at this price. Those already submitted keep theirs."""
    with platform.write() as tx:
        return cpu_prices.set_price(tx, caller, body)


@admin.delete("/cpu-price")
def withdraw_cpu_price(platform: CurrentPlatform, caller: CurrentCaller) -> CpuPrice:
    """Take no more jobs with no GPU. Those already submitted go on."""
    with platform.write() as tx:
        return cpu_prices.set_price(tx, caller, None)


@admin.post("/prices", status_code=201)
def schedule_price(
    body: prices.PriceLineIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> Price:
    """Set a price for one region, or from a later time."""
    return idempotency.run(Price, body, lambda tx: prices.schedule(tx, caller, body))


@admin.delete("/prices/{price_id}")
def withdraw_price(price_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Price:
    """Only one that has not started."""
    with platform.write() as tx:
        return prices.withdraw(tx, caller, price_id)


@quota_router.post("/quota/requests", status_code=201)
def request_quota(
    body: quota_requests.RequestIn, caller: CurrentCaller, idempotency: IdempotencyKey
) -> QuotaRequest:
    """Ask an admin to raise one limit."""
    return idempotency.run(
        QuotaRequest, body, lambda tx: quota_requests.create(tx, caller, body), Permission.RUN_JOBS
    )


@quota_router.get("/quota/requests")
def list_quota_requests(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[QuotaRequest]:
    with platform.read() as tx:
        return page(quota_requests.list_own(tx, caller, paging), QuotaRequest)


@admin.get("/quota/requests")
def list_all_quota_requests(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging, pending: bool = False
) -> Page[QuotaRequest]:
    with platform.read() as tx:
        return page(quota_requests.list_all(tx, caller, pending, paging), QuotaRequest)


@admin.post("/quota/requests/{request_id}/decision")
def decide_quota_request(
    request_id: str,
    body: quota_requests.DecisionIn,
    caller: CurrentCaller,
    idempotency: IdempotencyKey,
) -> QuotaRequest:
    """Approving raises the limit at once. Safe to repeat."""
    return idempotency.run(
        QuotaRequest,
        body,
        lambda tx: quota_requests.decide(tx, caller, request_id, body.approve, body.note),
    )
