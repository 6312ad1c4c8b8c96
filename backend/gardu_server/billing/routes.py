from typing import Annotated

from fastapi import Path
from pydantic import Field

from gardu.fields import Input, Note, Rupiah, Slug
from gardu.models import GpuType, Page, Wallet, WalletEntry
from gardu_server.accounts.access import org_for_admin
from gardu_server.api.idempotency import Once
from gardu_server.api.routing import Paged, Server, Who, admin_router, customer_router, page
from gardu_server.billing import prices, wallets

router = customer_router("billing")
admin = admin_router()


class NoteIn(Input):
    note: Note = ""


class CreditIn(NoteIn):
    amount_idr: Annotated[Rupiah, Field(ge=1)]


class PriceIn(Input):
    price_idr_per_gpu_hour: Annotated[Rupiah, Field(le=10**10)]
    spot_price_idr_per_gpu_hour: Rupiah | None = Field(
        None, description="By default, the price less the operator's spot discount."
    )


@router.get("/wallet")
def get_wallet(server: Server, caller: Who) -> Wallet:
    with server.read() as tx:
        return wallets.show_own(tx, caller)


@router.get("/wallet/entries")
def list_wallet_entries(server: Server, caller: Who, window: Paged) -> Page[WalletEntry]:
    """Newest first. The amounts sum to the balance."""
    with server.read() as tx:
        return page(wallets.list_entries(tx, caller, window), WalletEntry)


@router.get("/gpu-types")
def list_gpu_types(server: Server, window: Paged) -> Page[GpuType]:
    with server.read() as tx:
        return page(prices.list_prices(tx, window), GpuType)


@admin.get("/orgs/{org_id}/wallet")
def get_org_wallet(org_id: str, server: Server, caller: Who) -> Wallet:
    with server.read() as tx:
        return wallets.funds(tx, org_for_admin(tx, caller, org_id))


@admin.post("/orgs/{org_id}/credits", status_code=201)
def credit_wallet(org_id: str, body: CreditIn, caller: Who, once: Once) -> WalletEntry:
    return once.run(
        WalletEntry, body, lambda tx: wallets.credit(tx, caller, org_id, body.amount_idr, body.note)
    )


@admin.post("/orgs/{org_id}/credits/{entry_id}/reverse", status_code=201)
def reverse_credit(
    org_id: str, entry_id: str, body: NoteIn, caller: Who, once: Once
) -> WalletEntry:
    """Take back a mistaken credit with an opposite entry. Safe to repeat."""
    return once.run(
        WalletEntry,
        body,
        lambda tx: wallets.reverse_credit(tx, caller, org_id, entry_id, body.note),
    )


@admin.put("/gpu-types/{name}/price")
def set_price(name: Annotated[Slug, Path()], body: PriceIn, server: Server, caller: Who) -> GpuType:
    """Jobs already submitted keep their price."""
    with server.write() as tx:
        return prices.set_price(
            tx, caller, name, body.price_idr_per_gpu_hour, body.spot_price_idr_per_gpu_hour
        )
