"""Durations and sizes as people write and read them."""

import re
from decimal import Decimal

from gardu.errors import InputError
from gardu.messages import Message

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "detik"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes", "menit"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours", "jam"), 3600),
    **dict.fromkeys(("d", "day", "days", "hari"), 86400),
}
# At most two decimals: three would be thousands to an Indonesian reader.
_PART = re.compile(r"([0-9]+(?:[.,][0-9]{1,2})?)\s*([a-z]+)\s*")


def parse_seconds(text: str) -> int:
    """Read `90`, `90s`, `15m`, `1h30m` or `3d` as whole seconds."""
    tidy = text.strip().lower()[:64]
    if re.fullmatch(r"[0-9.,]+", tidy):
        tidy += "s"
    parts = _PART.findall(tidy)
    if not parts or _PART.sub("", tidy) or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        raise InputError(Message("spec.not_a_duration", text=text[:40]))
    seconds = sum(Decimal(n.replace(",", ".")) * _SECONDS_PER_UNIT[unit] for n, unit in parts)
    if seconds != int(seconds):
        raise InputError(Message("spec.duration_fraction", text=text))
    return int(seconds)


def format_seconds(seconds: int) -> str:
    """Return `1h30m` for 5400."""
    text = ""
    for unit in "dhms":
        count, seconds = divmod(seconds, _SECONDS_PER_UNIT[unit])
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def format_bytes(size_bytes: int) -> str:
    """Return `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{round(size_bytes / 2**power, 1):g} {unit}"
    return f"{size_bytes} bytes"
