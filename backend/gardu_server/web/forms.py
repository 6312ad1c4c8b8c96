"""A form as a request to the API.

`_do` is the method and the route, and may name fields in braces. Other names that start with `_`
stay out of the body. Dots nest, an empty field is left out, and `NAME:KIND` says how to read it.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from urllib.parse import parse_qsl, quote
from zoneinfo import ZoneInfo

from pydantic import JsonValue, TypeAdapter

from gardu.errors import InputError
from gardu.files.text import secret_value
from gardu.messages import Message, message_of
from gardu.spec.fields import dotenv_pairs
from gardu.spec.loading import MAX_SPEC_BYTES, given_in
from gardu.units import format_bytes
from gardu_server.core.errors import Invalid
from gardu_server.web.i18n import error_text, gettext

_MOST_FIELDS = 200
_SHOWN = TypeAdapter(dict[str, str])
_CONFLICTS = TypeAdapter(dict[str, JsonValue])


def parse(body: bytes) -> dict[str, str]:
    try:
        pairs = parse_qsl(
            body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FIELDS
        )
    except UnicodeDecodeError:
        raise Invalid("body", error_text("is not UTF-8; send it as UTF-8")) from None
    except ValueError:
        problem = error_text("has more than %(most)s fields", most=_MOST_FIELDS)
        raise Invalid("body", problem) from None
    return {name: value.replace("\r\n", "\n").replace("\0", "\ufffd") for name, value in pairs}


def body_of(form: Mapping[str, str]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for full_name, text in form.items():
        name, _, kind = full_name.partition(":")
        if name.startswith("_") or not (text.strip() or kind == "null"):
            continue
        if form.get("_do", "").startswith("PUT /v1/secrets/"):
            text = secret_value(text)
        value = _read(name, kind, text, form.get("_zone", ""))
        *parents, last = name.split(".")[:8]
        value = value if kind == "yaml" and last == "spec" else {last: value}
        for parent in reversed(parents):
            value = {parent: value}
        body = _merged(body, value)
    return body


def route_of(form: Mapping[str, str], body: Mapping[str, Any]) -> tuple[str, str]:
    method, _, route = form["_do"].partition(" ")
    if method not in ("POST", "PUT", "DELETE") or not route.startswith("/v1/"):
        raise Invalid("_do", error_text("is not one of the API's routes"))
    if route == "/v1/jobs" and body.get("sweep"):  # One form takes either.
        route = "/v1/sweeps"

    def segment(name: re.Match[str]) -> str:
        text = str(form.get(f"_{name[1]}") or body.get(name[1]) or "").strip()
        if not text:
            raise Invalid(name[1], Message("spec.required"))
        if "/" in text:
            raise Invalid(name[1], error_text("may not hold a '/'"))
        return quote(text, safe="")

    return method, re.sub(r"\{(\w+)\}", segment, route)


def _read(name: str, kind: str, text: str, zone: str) -> Any:
    match kind:
        case "null":
            return text.strip() or None
        case "list":
            return re.findall(r"[^\s,;]+", text)
        case "one":
            return [text]
        case "pairs":
            return _pairs(name, text)
        case "time":
            return _in_zone(text, zone)
        case "yaml":
            return _yaml(name, text)
    return text


def _pairs(name: str, text: str) -> dict[object, object]:
    try:
        return dotenv_pairs(text)
    except ValueError as error:
        raise Invalid(name, message_of(error)) from None


def _in_zone(text: str, zone: str) -> str:
    """The viewer's. If the browser did not say, the API takes it as the operator's."""
    try:
        return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).isoformat()
    except (ValueError, KeyError, OSError):
        return text


def _yaml(name: str, text: str) -> dict[str, object]:
    if len(text) > MAX_SPEC_BYTES:
        limit = format_bytes(MAX_SPEC_BYTES)
        raise Invalid(name, error_text("is larger than the limit of %(limit)s", limit=limit))
    try:
        given: dict[str, object] = json.loads(json.dumps(given_in(text)))
    except InputError as error:
        raise Invalid(name, message_of(error)) from None
    return given


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = {
        key: _merged(first[key], value)
        for key, value in second.items()
        if isinstance(value, dict) and isinstance(first.get(key), dict)
    }
    return first | second | both


class Edit:
    """Merges a viewer's changes with what is stored now, since a PUT replaces everything.

    The form carries the values that it showed, in `_shown`. After a conflict it also carries those
    that the conflict showed, in `_conflicts`, so that sending it again overwrites them.
    """

    def __init__(self, form: Mapping[str, str]) -> None:
        self._shown = body_of(_SHOWN.validate_json(form["_shown"]))
        self._known_conflicts = _CONFLICTS.validate_json(form.get("_conflicts") or "{}")
        # By field: the value now, where the viewer and someone else both changed it.
        self.conflicts: dict[str, JsonValue] = {}

    @property
    def conflicts_field(self) -> str:
        return json.dumps(self._known_conflicts | self.conflicts)

    def errors(self) -> dict[str, str]:
        return {name: _describe_conflict(now) for name, now in self.conflicts.items()}

    def merge(self, typed: dict[str, Any], now: Mapping[str, str]) -> dict[str, Any]:
        """The body to send. `now` has the fields that a new page would show."""
        return self._merge_fields("", self._shown, typed, body_of(now))

    def _merge_fields(
        self, prefix: str, shown: dict[str, Any], typed: dict[str, Any], now: dict[str, Any]
    ) -> dict[str, Any]:
        merged = {}
        for name in typed | now:
            value = self._merge_one(prefix + name, shown.get(name), typed.get(name), now.get(name))
            if value is not None or (name in typed and typed[name] is None):
                merged[name] = value
        return merged

    def _merge_one(self, field: str, shown: Any, typed: Any, now: Any) -> Any:
        if isinstance(typed, dict) and isinstance(now, dict):
            before = shown if isinstance(shown, dict) else {}
            return self._merge_fields(f"{field}.", before, typed, now)
        shown = self._known_conflicts.get(field, shown)
        if typed == shown:
            return now
        if now not in (shown, typed):
            self.conflicts[field] = now
        return typed


def _describe_conflict(now: JsonValue) -> str:
    if now is None:
        return gettext("was emptied since this page was opened; send it again to overwrite that")
    text = now if isinstance(now, str) else json.dumps(now, ensure_ascii=False)
    return gettext(
        "was changed to %(value)s since this page was opened; send it again to overwrite that",
        value=text,
    )
