"""Amounts, durations and sizes as people write them."""

import math
import re
import unicodedata
from decimal import Decimal

from gardu.errors import InputError
from gardu.messages import Message
from gardu.money import MAX_IDR

_UNITS = {
    "": 1,
    "k": 10**3,
    "rb": 10**3,
    "ribu": 10**3,
    "jt": 10**6,
    "juta": 10**6,
    "miliar": 10**9,
    "milyar": 10**9,
    "triliun": 10**12,
}
_AMOUNT = re.compile(
    r"(?:rp\.?|idr)? ?(?P<number>[0-9](?:[0-9., _]*[0-9])?)(?:[.,]-{1,2})? ?"
    r"(?P<unit>[a-z]*?)\.? ?(?:rupiah|idr)?"
)
_NUMBER_FORMS = [
    re.compile(form)
    for form in (
        r"(?P<whole>[0-9]+)(?:[.,](?P<fraction>[0-9]{1,2}))?",
        r"(?P<whole>[1-9][0-9]{0,2}(?:[. _][0-9]{3})+)(?:,(?P<fraction>[0-9]{1,2}))?",
        # English grouping, only where a second comma or a decimal point rules out a decimal comma.
        r"(?P<whole>[1-9][0-9]{0,2}(?:,[0-9]{3}){2,})(?:\.(?P<fraction>[0-9]{1,2}))?",
        r"(?P<whole>[1-9][0-9]{0,2},[0-9]{3})\.(?P<fraction>[0-9]{2})",
    )
]
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "detik"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes", "menit"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours", "jam"), 3600),
    **dict.fromkeys(("d", "day", "days", "hari"), 86400),
}
# At most two decimals: three would be thousands to an Indonesian reader.
_PART = re.compile(r"([0-9]+(?:[.,][0-9]{1,2})?)\s*([a-z]+)\s*")
_MIB_PER_UNIT = {"k": Decimal(1) / 1024, "m": Decimal(1), "g": Decimal(2**10), "t": Decimal(2**20)}
_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(?:[.,][0-9]{1,9})?) ?(?:(?P<unit>[kmgt])i?b?)?")


def parse_idr(text: str) -> int:
    """Read `Rp1.500.000`, `1,5jt` or `500rb` as whole rupiah, and refuse what is ambiguous."""
    tidy = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    shown = repr(text[:40])
    if "-" in tidy[:5] and not tidy.endswith("-"):
        raise InputError(Message("spec.amount_negative", text=shown))
    match = _AMOUNT.fullmatch(tidy) if len(tidy) <= 40 else None
    if match and match["unit"] == "m":
        raise InputError(Message("spec.amount_m", text=shown, number=match["number"]))
    if not match or match["unit"] not in _UNITS:
        raise InputError(Message("spec.not_an_amount", text=shown))
    amount = _read_number(match["number"], shown) * _UNITS[match["unit"]]
    if amount != amount.to_integral_value():
        raise InputError(Message("spec.amount_fraction", text=shown))
    if amount > MAX_IDR:
        raise InputError(Message("spec.amount_too_large", text=shown, most_idr=MAX_IDR))
    return int(amount)


def _read_number(number: str, shown: str) -> Decimal:
    for form in _NUMBER_FORMS:
        if parts := form.fullmatch(number):
            whole = re.sub(r"\D", "", parts["whole"])
            return Decimal(f"{whole}.{parts['fraction'] or 0}")
    if re.fullmatch(r"[0-9]{1,3},[0-9]{3}", number):
        meant = number.replace(",", ".")
        raise InputError(Message("spec.amount_comma", text=shown, meant=meant))
    raise InputError(Message("spec.amount_grouping", text=shown))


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


def parse_memory_mib(text: str) -> int:
    """Read `16GB`, `16Gi`, `16g` or `512 MiB`. As on a memory module, a GB is 1,024 MB."""
    match = _SIZE.fullmatch(" ".join(unicodedata.normalize("NFKC", text).lower().split()))
    if not match:
        raise InputError(Message("spec.not_a_memory_size", text=text[:40]))
    number = match["number"]
    if not match["unit"]:
        raise InputError(Message("spec.memory_needs_unit", number=number))
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", number):
        raise InputError(Message("spec.ambiguous_decimal", text=number))
    return math.ceil(Decimal(number.replace(",", ".")) * _MIB_PER_UNIT[match["unit"]])
