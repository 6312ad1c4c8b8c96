"""Who sells and who buys, as documents name them."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator
from stdnum import luhn

from gardu.errors import FieldError
from gardu.messages import Message, message_of
from gardu.models import BillingProfile, BuyerType, Language, Party
from gardu.spec.fields import Email, Input, Name, Note, fold_case
from gardu_server.billing import tax, tax_rates
from gardu_server.core import tax_ids
from gardu_server.core.platform import Tx
from gardu_server.core.settings import Settings
from gardu_server.core.translation import translate
from gardu_server.finance.models import Profile
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, Permission, lock_org


def _on_one_line(address: object) -> object:
    """An address is pasted with its line breaks."""
    if not isinstance(address, str):
        return address
    lines = (" ".join(line.split()).strip(" ,") for line in address.splitlines())
    return ", ".join(filter(None, lines))


class ProfileIn(Input):
    name: Name | None = Field(None, description="The legal name. By default, the organisation's.")
    address: Annotated[Note, BeforeValidator(_on_one_line)] = ""
    email: Email | None = Field(
        None, description="Gets invoices, beside owners and billing members."
    )
    npwp: tax_ids.Npwp | None = Field(None, description="Or a NIK that is registered as one.")
    nik: tax_ids.Nik | None = Field(None, description="Of a person who has no NPWP.")
    nitku: tax_ids.Nitku | None = Field(None, description="By default, the head office's.")
    buyer_type: Annotated[BuyerType, BeforeValidator(fold_case)] = "regular"
    language: Annotated[Language, BeforeValidator(fold_case)] = "id"

    @model_validator(mode="before")
    @classmethod
    def _blank_means_absent(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if value is not None and str(value).strip() not in ("", "-")
        }

    @model_validator(mode="after")
    def _numbers_agree(self) -> Self:
        try:
            tax_ids.whole_nitku(self.whole_npwp, self.nitku)
        except ValueError as error:
            raise FieldError("nitku", message_of(error)) from None
        if self.buyer_type != "regular" and not self.whole_npwp:
            raise FieldError("npwp", Message("finance.collector_needs_npwp"))
        return self

    @property
    def whole_npwp(self) -> str | None:
        return self.npwp or (self.nitku or "")[:-6] or None


def seller(settings: Settings) -> Party:
    npwp = settings.seller_npwp
    nitku = tax_ids.whole_nitku(npwp, settings.seller_nitku)
    return Party(name=settings.seller_name, address=settings.seller_address, npwp=npwp, nitku=nitku)


def of(tx: Tx, org_id: str) -> BillingProfile:
    stored = tx.get(Profile, org_id) or ProfileIn()
    found = {name: getattr(stored, name) for name in ProfileIn.model_fields}
    found |= {
        "name": stored.name or accounts.org_name(tx, org_id),
        "warnings": _warnings(stored.npwp),
    }
    return BillingProfile.model_validate(found)


def buyer(tx: Tx, org_id: str) -> Party:
    return Party.model_validate(of(tx, org_id).model_dump())


def levy_for(tx: Tx, org_id: str, price_idr: int) -> tax.Levy:
    buyer_type = of(tx, org_id).buyer_type
    return tax.levy(price_idr, tax_rates.in_force(tx), buyer_type, is_pkp=tx.settings.seller_pkp)


def replace(tx: Tx, caller: Caller, wanted: ProfileIn) -> BillingProfile:
    org_id = lock_org(tx, caller.require(Permission.PAY))
    before, npwp = of(tx, org_id), wanted.whole_npwp
    numbers = {"npwp": npwp, "nitku": tax_ids.whole_nitku(npwp, wanted.nitku)}
    tx.merge(Profile(org_id=org_id, **dict(wanted) | numbers))
    after = of(tx, org_id)
    fields = ProfileIn.model_fields
    changed = [name for name in fields if getattr(before, name) != getattr(after, name)]
    if changed:  # Only their names: the log is kept for ever, and a NIK is personal.
        audit.record(tx, caller.actor, "billing_profile.set", org_id, org_id, changed=changed)
    return after


def _warnings(npwp: str | None) -> list[str]:
    if npwp and npwp.startswith("0") and not luhn.is_valid(npwp[:10]):
        return [translate(Message("finance.npwp_check_digit", npwp=npwp))]
    return []
