"""The operator's side of billing, reached as `Client.admin.finance`."""

from collections.abc import Iterator
from datetime import datetime
from os import PathLike
from pathlib import Path

from gardu import models
from gardu.client.billing import document_path, export_name
from gardu.client.transport import Transport, path

_EXPORTS = ("journal", "documents", "coretax")


class FinanceClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def top_ups(
        self, *, org_id: str | None = None, pending: bool = False, limit: int | None = None
    ) -> Iterator[models.TopUp]:
        return self._http.items(
            models.TopUp, "/v1/admin/top-ups", limit, org_id=org_id, pending=pending
        )

    def create_top_up(self, org_id: str, amount_idr: int) -> models.TopUp:
        """For a transfer that matches no top-up of the customer's own."""
        route = path("/v1/admin/orgs/{}/top-ups", org_id)
        return self._http.post(models.TopUp, route, amount_idr=amount_idr)

    def confirm_top_up(
        self,
        top_up_id: str,
        *,
        received_idr: int | None = None,
        reference: str = "",
        withholding_slip: str = "",
    ) -> models.TopUp:
        """An amount that is short by the PPh 23 is taken as withheld."""
        route = path("/v1/admin/top-ups/{}/confirm", top_up_id)
        proof = {"reference": reference, "withholding_slip": withholding_slip}
        return self._http.post(models.TopUp, route, received_idr=received_idr, **proof)

    def documents(
        self,
        *,
        org_id: str | None = None,
        kind: str | None = None,
        unpaid: bool = False,
        limit: int | None = None,
    ) -> Iterator[models.Document]:
        return self._http.items(
            models.Document, "/v1/admin/documents", limit, org_id=org_id, kind=kind, unpaid=unpaid
        )

    def save_document(
        self, id_or_number: str, file: str | PathLike[str], *, language: str | None = None
    ) -> Path:
        return self._http.save(
            document_path("/v1/admin/documents/{}/pdf", id_or_number), file, language=language
        )

    def confirm_invoice(
        self,
        id_or_number: str,
        *,
        received_idr: int | None = None,
        reference: str = "",
        withholding_slip: str = "",
    ) -> models.Document:
        """Of a postpaid month. Return the receipt."""
        proof = {"reference": reference, "withholding_slip": withholding_slip}
        return self._on_invoice(id_or_number, "confirm", received_idr=received_idr, **proof)

    def set_withholding_slip(self, id_or_number: str, slip: str) -> models.Document:
        """Add or correct the PPh 23 slip of a paid invoice, or of its receipt."""
        route = document_path("/v1/admin/documents/{}/withholding-slip", id_or_number)
        return self._http.put(models.Document, route, number=slip)

    def credit_invoice(
        self, id_or_number: str, *, note: str, price_idr: int | None = None
    ) -> models.Document:
        """Return the credit note, which is by default for all that is left."""
        return self._on_invoice(id_or_number, "credit-notes", note=note, price_idr=price_idr)

    def reissue_invoice(self, id_or_number: str, *, note: str) -> models.Document:
        """Return the new invoice, which has today's billing profile."""
        return self._on_invoice(id_or_number, "reissue", note=note)

    def statement(self, org_id: str, month: str = "current") -> models.Statement:
        route = path("/v1/admin/orgs/{}/statements/{}", org_id, month.replace("/", "-"))
        return self._http.get(models.Statement, route)

    def terms(self, org_id: str) -> models.BillingTerms:
        return self._http.get(models.BillingTerms, path("/v1/admin/orgs/{}/terms", org_id))

    def set_terms(
        self,
        org_id: str,
        *,
        discount_percent: float = 0,
        credit_limit_idr: int = 0,
        payment_days: int = 30,
    ) -> models.BillingTerms:
        """Replace all three."""
        return self._http.put(
            models.BillingTerms,
            path("/v1/admin/orgs/{}/terms", org_id),
            discount_percent=discount_percent,
            credit_limit_idr=credit_limit_idr,
            payment_days=payment_days,
        )

    def suspend(self, org_id: str, *, note: str = "") -> models.Wallet:
        return self._http.put(
            models.Wallet, path("/v1/admin/orgs/{}/suspension", org_id), note=note
        )

    def resume(self, org_id: str) -> models.Wallet:
        return self._http.delete(models.Wallet, path("/v1/admin/orgs/{}/suspension", org_id))

    def forgive_debt(self, org_id: str, *, note: str = "") -> models.Wallet:
        return self._http.post(
            models.Wallet, path("/v1/admin/orgs/{}/debt/forgive", org_id), note=note
        )

    def schedule_price(
        self,
        gpu_type: str,
        price_idr_per_gpu_hour: int | None,
        *,
        spot_price_idr_per_gpu_hour: int | None = None,
        region: str | None = None,
        starts_at: datetime | str | None = None,
    ) -> models.Price:
        """A price of None ends a region's own."""
        return self._http.post(
            models.Price,
            "/v1/admin/prices",
            gpu_type=gpu_type,
            price_idr_per_gpu_hour=price_idr_per_gpu_hour,
            spot_price_idr_per_gpu_hour=spot_price_idr_per_gpu_hour,
            region=region,
            starts_at=starts_at and str(starts_at),
        )

    def withdraw_price(self, price_id: str) -> models.Price:
        return self._http.delete(models.Price, path("/v1/admin/prices/{}", price_id))

    def change_tax_rules(
        self, *, starts_at: datetime | str | None = None, **changes: int | str
    ) -> models.TaxRules:
        """The changes are fields of `TaxRules`."""
        return self._http.post(
            models.TaxRules,
            "/v1/admin/tax-rules",
            **changes,
            starts_at=starts_at and str(starts_at),
        )

    def report(self, month: str | None = None) -> models.FinanceReport:
        return self._http.call(
            models.FinanceReport, "GET", "/v1/admin/finance", params={"month": month}, timeout=600
        )

    def export(
        self, name: str, folder: str | PathLike[str], *, month: str | None = None
    ) -> list[Path]:
        """`journal` or `documents` for Excel, or `coretax`, a file for each 1,000 invoices."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        if (name := export_name(name, _EXPORTS)) != "coretax":
            return [self._http.save(f"/v1/admin/exports/{name}.csv", folder, month=month)]
        route = "/v1/admin/exports/coretax.xml"
        with self._http.stream("GET", route, params={"month": month}) as first:
            parts = int(first.headers["Gardu-Parts"])
        return [self._http.save(route, folder, month=month, part=n + 1) for n in range(parts)]

    def _on_invoice(self, id_or_number: str, action: str, **body: object) -> models.Document:
        route = document_path(f"/v1/admin/documents/{{}}/{action}", id_or_number)
        return self._http.post(models.Document, route, **body)
