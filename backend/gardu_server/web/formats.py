"""Numbers, money and times, as the viewer reads them."""

import io
import json
import math
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime
from operator import attrgetter
from typing import Any
from urllib.parse import quote

from babel.dates import format_date
from markupsafe import Markup
from ruamel.yaml import YAML

from gardu.messages import INDONESIAN_MARKS
from gardu.money import format_idr
from gardu_server.core import dates
from gardu_server.core.translation import current_language
from gardu_server.web.context import current
from gardu_server.web.i18n import gettext

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
NOTHING = "–"


def step(value: float) -> str:
    """A job may report any number at all."""
    return number(value) if abs(value) < 1e18 else NOTHING


def number(value: float | None, decimals: int = 0) -> str:
    if value is None:
        return NOTHING
    text = f"{value:,.{decimals}f}"
    text = text.rstrip("0").rstrip(".") if decimals else text
    if current_language.get() == "id":
        return text.translate(INDONESIAN_MARKS)
    # English groups by spaces, since a comma beside Rp74.000 would read as a decimal mark.
    return text.replace(",", "\u202f")


def significant(value: float | None) -> str:
    """Three digits or so, whatever its size."""
    size = abs(value or 0)
    return number(value, 0 if size >= 100 else 2 if size >= 1 else 4)


def figure(value: float | str | None) -> str:
    """A job's own metric, which may be of any size, or not finite. Four digits or so."""
    if value is None:
        return NOTHING
    value = float(value)
    if value == 0 or 1e-3 <= abs(value) < 1e12:
        return number(value, max(0, 3 - math.floor(math.log10(abs(value) or 1))))
    text = f"{value:.4g}"
    text = text.translate(INDONESIAN_MARKS) if current_language.get() == "id" else text
    return {"nan": "NaN", "inf": "∞", "-inf": "-∞"}.get(text, text)


def rupiah(amount_idr: float | None) -> str:
    return NOTHING if amount_idr is None else format_idr(round(amount_idr))


def approximate(amount_idr: int | None) -> str:
    """An estimate has three digits at most."""
    return rupiah(amount_idr and round(amount_idr, 3 - len(str(amount_idr))))


def short_rupiah(amount_idr: float) -> str:
    units = {1e12: gettext("trillion"), 1e9: gettext("billion"), 1e6: gettext("million")}
    for size, unit in units.items():
        if abs(amount_idr) >= size:
            return f"Rp{number(amount_idr / size, 2)} {unit}"
    return rupiah(amount_idr)


def size(size_bytes: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size_bytes >= 2**power:
            return f"{number(size_bytes / 2**power, 1)} {unit}"
    return f"{size_bytes} B"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 120:
        return gettext("%(seconds)s s", seconds=number(seconds, 1 if seconds < 10 else 0))
    return dates.duration(round(seconds), current_language.get())


def timestamp(at: datetime | str | None, *, seconds: bool = False) -> str:
    """In the operator's zone, until the script rewrites it in the viewer's."""
    if at is None:
        return NOTHING
    at = datetime.fromisoformat(at) if isinstance(at, str) else at
    local = at.astimezone(current.get().settings.time_zone)
    clock = f"{local:%H:%M:%S}" if seconds else f"{local:%H:%M}"
    text = f"{day(local.date())}, {clock} {local:%Z}"
    html = Markup('<time datetime="{}" data-style="{}">{}</time>')
    return html.format(at.isoformat(), "seconds" if seconds else "minutes", text)


def day(on: date | None, pattern: str = "d MMM y") -> str:
    return format_date(on, pattern, current_language.get()) if on else NOTHING


def month(name: str) -> str:
    return dates.month(name, current_language.get())


def log_text(data: bytes) -> str:
    """Without colours, and with only the last drawing of each progress bar."""
    lines = _TERMINAL_CODES.sub("", data.decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(item) for key, item in value.items() if item is not None}


def pairs(rows: Iterable[object], *names: str) -> list[Any]:
    return list(map(attrgetter(*names), rows))


def as_yaml(value: Any) -> str:
    text = io.StringIO()
    YAML().dump(value, text)
    return text.getvalue()


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def segment(value: object) -> str:
    """One step of a URL's path."""
    return quote(str(value), safe="")


FILTERS: tuple[Callable[..., Any], ...] = (
    *(number, significant, step, rupiah, approximate, size, duration, timestamp, day, month),
    *(figure, log_text, without_nulls, pairs, as_yaml, as_json, segment),
)
