"""Merges a viewer's changes to a form with what is stored now, since a PUT replaces everything.

The form carries the values that it showed, in `_shown`. After a conflict it also carries those
that the conflict showed, in `_conflicts`, so that sending it again overwrites them.
"""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue, TypeAdapter

from gardu_server.web import forms
from gardu_server.web.i18n import gettext

_SHOWN = TypeAdapter(dict[str, str])
_CONFLICTS = TypeAdapter(dict[str, JsonValue])


class Edit:
    def __init__(self, form: Mapping[str, str]) -> None:
        self._shown = forms.body_of(_SHOWN.validate_json(form["_shown"]))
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
        return self._merge_fields("", self._shown, typed, forms.body_of(now))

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
