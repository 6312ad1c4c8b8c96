"""Reads a time zone as people write it."""

from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from gardu.messages import Message
from gardu_server.core.errors import Invalid

INDONESIAN = {"WIB": "Asia/Jakarta", "WITA": "Asia/Makassar", "WIT": "Asia/Jayapura"}


def named(text: str) -> ZoneInfo:
    name = _by_spelling().get("_".join(text.lower().split()))
    if name is None:
        raise Invalid("time_zone", Message("schedules.unknown_zone", text=text))
    return ZoneInfo(name)


@cache
def _by_spelling() -> dict[str, str]:
    # Places only: EST has no summer time, and Etc/GMT+7 is seven hours *behind* UTC.
    places = {name for name in available_timezones() if "/" in name and name[:4] != "Etc/"}
    names = {name: name for name in (*places, "UTC")} | INDONESIAN
    return {spelling.lower(): name for spelling, name in names.items()}
