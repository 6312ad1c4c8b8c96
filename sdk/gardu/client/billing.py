"""Top-ups, documents, budgets and exports, reached as `Client.billing`."""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

from gardu import models
from gardu.client.transport import Transport, path
from gardu.errors import InputError

_EXPORTS = ("usage", "wallet", "focus")


class BillingClient:
    """A method that takes a `file` saves to it, or into it if it is a folder."""

    def __init__(self, http: Transport) -> None:
        self._http = http

    def create_top_up(
        self, amount_idr: int, *, method: str | None = None, idempotency_key: str | None = None
    ) -> models.TopUp:
        """The amount is what the wallet gets. PPN comes on top."""
        return self._http.post(
            models.TopUp, "/v1/top-ups", idempotency_key, amount_idr=amount_idr, method=method
        )

    def top_ups(self, *, limit: int | None = None) -> Iterator[models.TopUp]:
        """Newest first."""
        return self._http.items(models.TopUp, "/v1/top-ups", limit)

    def top_up(self, top_up_id: str) -> models.TopUp:
        return self._http.get(models.TopUp, path("/v1/top-ups/{}", top_up_id))

    def cancel_top_up(self, top_up_id: str) -> models.TopUp:
        return self._http.post(models.TopUp, path("/v1/top-ups/{}/cancel", top_up_id))

    def expiring_credits(self) -> Iterator[models.ExpiringCredit]:
        return self._http.items(models.ExpiringCredit, "/v1/wallet/expiring-credits")

    def prices(self, *, gpu_type: str | None = None) -> Iterator[models.Price]:
        """Past, current and scheduled list prices."""
        return self._http.items(models.Price, "/v1/prices", gpu_type=gpu_type)

    def tax_rules(self) -> Iterator[models.TaxRules]:
        """The latest first."""
        return self._http.items(models.TaxRules, "/v1/tax-rules")

    def profile(self) -> models.BillingProfile:
        return self._http.get(models.BillingProfile, "/v1/billing-profile")

    def set_profile(self, **fields: str | None) -> models.BillingProfile:
        """Replace all of it. The fields are those of `BillingProfile`, but for `warnings`."""
        return self._http.call(models.BillingProfile, "PUT", "/v1/billing-profile", json=fields)

    def documents(
        self, *, kind: str | None = None, unpaid: bool = False, limit: int | None = None
    ) -> Iterator[models.Document]:
        """Newest first."""
        return self._http.items(models.Document, "/v1/documents", limit, kind=kind, unpaid=unpaid)

    def document(self, id_or_number: str) -> models.Document:
        return self._http.get(models.Document, document_path("/v1/documents/{}", id_or_number))

    def save_document(
        self, id_or_number: str, file: str | PathLike[str], *, language: str | None = None
    ) -> Path:
        return self._http.save(
            document_path("/v1/documents/{}/pdf", id_or_number), file, language=language
        )

    def save_proforma(
        self, top_up_id: str, file: str | PathLike[str], *, language: str | None = None
    ) -> Path:
        return self._http.save(path("/v1/top-ups/{}/pdf", top_up_id), file, language=language)

    def statements(self) -> Iterator[models.Statement]:
        """Of the months that are closed, newest first."""
        return self._http.items(models.Statement, "/v1/statements")

    def statement(self, month: str = "current") -> models.Statement:
        return self._http.get(models.Statement, document_path("/v1/statements/{}", month))

    def save_statement(
        self, month: str, file: str | PathLike[str], *, language: str | None = None
    ) -> Path:
        return self._http.save(
            document_path("/v1/statements/{}/pdf", month), file, language=language
        )

    def export(self, name: str, file: str | PathLike[str], *, month: str | None = None) -> Path:
        """`usage` or `wallet` for Excel, or `focus`."""
        return self._http.save(f"/v1/exports/{export_name(name, _EXPORTS)}.csv", file, month=month)

    def budgets(self) -> Iterator[models.Budget]:
        return self._http.items(models.Budget, "/v1/budgets")

    def create_budget(
        self,
        amount_idr: int,
        *,
        project: str | None = None,
        member_id: str | None = None,
        alert_percents: Sequence[int] = (50, 80, 100),
        hard_stop: bool = False,
    ) -> models.Budget:
        limit = {"amount_idr": amount_idr, "alert_percents": list(alert_percents)}
        scope = {"project": project, "member_id": member_id}
        return self._http.post(models.Budget, "/v1/budgets", hard_stop=hard_stop, **limit, **scope)

    def update_budget(
        self, budget_id: str, amount_idr: int, *, alert_percents: Sequence[int], hard_stop: bool
    ) -> models.Budget:
        route = path("/v1/budgets/{}", budget_id)
        limit = {"amount_idr": amount_idr, "alert_percents": list(alert_percents)}
        return self._http.put(models.Budget, route, hard_stop=hard_stop, **limit)

    def delete_budget(self, budget_id: str) -> models.Budget:
        return self._http.delete(models.Budget, path("/v1/budgets/{}", budget_id))


def document_path(template: str, name: str) -> str:
    """A slash cannot be in a route, so INV/2027/000001 travels as INV-2027-000001."""
    return path(template, name.replace("/", "-"))


def export_name(name: str, known: Sequence[str]) -> str:
    if (tidy := name.strip().lower().removesuffix(".csv").removesuffix(".xml")) not in known:
        raise InputError(f"there is no export {name!r}; choose from {', '.join(known)}")
    return tidy
