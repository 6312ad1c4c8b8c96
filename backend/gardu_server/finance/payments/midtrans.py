"""Midtrans Snap."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from datetime import timedelta, timezone
from functools import cache
from typing import Any

import httpx
import structlog

from gardu.messages import Message
from gardu_server.finance.payments.gateway import (
    Channel,
    Failure,
    GatewayUnavailable,
    Notice,
    Order,
    Status,
)

log = structlog.get_logger()

_HOSTS = {
    "production": ("https://app.midtrans.com", "https://api.midtrans.com"),
    "sandbox": ("https://app.sandbox.midtrans.com", "https://api.sandbox.midtrans.com"),
}
_BANKS = "bca_va", "bni_va", "bri_va", "cimb_va", "permata_va", "echannel", "other_va"
_PAYMENTS: dict[Channel, tuple[str, ...]] = {
    "qris": ("other_qris",),
    "virtual_account": _BANKS,
    "e_wallet": ("gopay", "shopeepay"),
}
_WAITING = ("pending", "authorize")
_FAILED: dict[str, Failure] = {
    "deny": "denied",
    "failure": "failed",
    "cancel": "cancelled",
    "expire": "expired",
}
_MIDTRANS_ZONE = timezone(timedelta(hours=7))
_ID = re.compile(r"[A-Za-z0-9][\w~.-]{0,99}", re.ASCII)
_TIMEOUT_SECONDS = 5  # Midtrans waits 15 for a notification, which may take two requests.
_certificates = cache(httpx.create_ssl_context)  # Loading them is slow.


def signature(order_id: str, status_code: str, gross_amount: str, server_key: str) -> str:
    signed = order_id + status_code + gross_amount + server_key
    return hashlib.sha512(signed.encode(errors="replace")).hexdigest()


class Midtrans:
    def __init__(self, server_key: str, environment: str) -> None:
        self._key, self.is_sandbox = server_key, environment == "sandbox"
        self._snap_url, self._api_url = _HOSTS.get(environment) or [environment.rstrip("/")] * 2

    def checkout(self, order: Order) -> str:
        items = {"Isi saldo": order.price_idr, "PPN": order.ppn_idr}
        lifetime = {
            "unit": "minutes",
            "duration": (order.expires_at - order.created_at) // timedelta(minutes=1),
        }
        body = {
            "transaction_details": {"order_id": order.id, "gross_amount": sum(items.values())},
            "item_details": [
                {"name": name, "price": idr, "quantity": 1} for name, idr in items.items() if idr
            ],
            "enabled_payments": [name for channel in order.channels for name in _PAYMENTS[channel]],
            "expiry": {
                "start_time": f"{order.created_at.astimezone(_MIDTRANS_ZONE):%Y-%m-%d %H:%M:%S %z}",
                **lifetime,
            },
            # Or the merchant's own setting could close the page sooner, with no notification.
            "page_expiry": lifetime,
        }
        http_status, answer = self._call("POST", f"{self._snap_url}/snap/v1/transactions", body)
        url = _text(answer, "redirect_url")
        if http_status != 201 or not url.startswith(("https://", "http://")):
            errors = answer.get("error_messages")
            log.error("Midtrans refused an order", order_id=order.id, errors=errors)
            raise GatewayUnavailable(Message("finance.gateway_refused", status=http_status))
        return url

    def verify(self, notification: Mapping[str, object]) -> Notice | None:
        order_id, status_code, gross_amount, given = (
            _text(notification, name)
            for name in ("order_id", "status_code", "gross_amount", "signature_key")
        )
        expected = signature(order_id, status_code, gross_amount, self._key)
        if not hmac.compare_digest(expected.encode(), given.encode(errors="replace")):
            return None
        transaction_id = _text(notification, "transaction_id")  # It is not signed.
        return Notice(order_id, transaction_id if _ID.fullmatch(transaction_id) else None)

    def status(self, order_or_transaction_id: str) -> Status | None:
        _, answer = self._call("GET", f"{self._api_url}/v2/{order_or_transaction_id}/status")
        code, state = answer.get("status_code"), answer.get("transaction_status")
        if code == "404":
            return None
        order_id, transaction_id = _text(answer, "order_id"), _text(answer, "transaction_id")
        if not (state and order_id and _ID.fullmatch(transaction_id)):
            raise GatewayUnavailable(Message("finance.gateway_odd_status", status=str(code)[:20]))
        is_rupiah = answer.get("currency", "IDR") == "IDR"
        gross_idr = _rupiah(answer.get("gross_amount")) if is_rupiah else None
        found = Status(order_id, transaction_id, gross_idr, "waiting")
        if state in ("settlement", "capture"):
            is_sure = code == "200" and answer.get("fraud_status") in (None, "accept")
            return found._replace(outcome="paid") if is_sure else found
        if state in ("refund", "chargeback"):
            return found._replace(outcome="paid", returned_idr=gross_idr or 0)
        if state in ("partial_refund", "partial_chargeback"):
            if (returned_idr := _rupiah(answer.get("refund_amount"))) is None:
                raise GatewayUnavailable(Message("finance.gateway_no_refund_amount"))
            return found._replace(outcome="paid", returned_idr=returned_idr)
        if state not in (*_WAITING, *_FAILED):
            log.warning("Midtrans has a status that Gardu does not know", status=state)
        return found._replace(outcome=_FAILED[state]) if state in _FAILED else found

    def _call(self, method: str, url: str, body: object = None) -> tuple[int, dict[str, Any]]:
        try:
            answer = httpx.request(
                method,
                url,
                json=body,
                auth=(self._key, ""),
                headers={"Accept": "application/json"},
                timeout=_TIMEOUT_SECONDS,
                verify=_certificates(),
            )
            content = answer.json()
        except (httpx.HTTPError, ValueError) as error:
            problem = Message("finance.gateway_silent", error=type(error).__name__)
            raise GatewayUnavailable(problem) from None
        return answer.status_code, content if isinstance(content, dict) else {}


def _text(fields: Mapping[str, object], name: str) -> str:
    value = fields.get(name)
    return value if isinstance(value, str) else ""


def _rupiah(amount: object) -> int | None:
    whole = re.fullmatch(r"([0-9]{1,18})(\.0*)?", str(amount))
    return int(whole[1]) if whole else None
