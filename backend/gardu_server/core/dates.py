"""Dates and durations in words, for mail, documents and the dashboard."""

from datetime import date, datetime

from babel.dates import format_date, format_time
from babel.units import format_unit

from gardu.messages import Language

# British English puts the day first and counts 24 hours, as Indonesian does.
_LOCALES = {"id": "id", "en": "en_GB"}
_UNIT_SECONDS = {"day": 86400, "hour": 3600, "minute": 60}


def month(name: str, language: Language) -> str:
    """January 2027, from 2027-01."""
    return format_date(date.fromisoformat(f"{name}-01"), "MMMM y", _LOCALES[language])


def day(when: date, language: Language) -> str:
    return format_date(when, "long", _LOCALES[language])


def moment(when: datetime, language: Language) -> str:
    time = format_time(when.time(), "short", locale=_LOCALES[language])
    return f"{day(when, language)}, {time} {when:%Z}"


def duration(seconds: int, language: Language) -> str:
    """Its two largest units, rounded down."""
    parts: list[str] = []
    for unit, unit_seconds in _UNIT_SECONDS.items():
        count, seconds = divmod(seconds, unit_seconds)
        if count or (unit == "minute" and not parts):
            parts.append(format_unit(count, unit, format="0", locale=_LOCALES[language]))
    return " ".join(parts[:2])
