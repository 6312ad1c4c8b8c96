"""Counts of tokens and parameters, as people write them."""

import re
import unicodedata
from decimal import Decimal

from gardu.messages import Message

_POWERS = {
    "": 0,
    **dict.fromkeys(("k", "rb", "ribu", "thousand"), 3),
    **dict.fromkeys(("m", "jt", "juta", "million"), 6),
    **dict.fromkeys(("b", "bn", "g", "miliar", "milyar", "billion"), 9),
    **dict.fromkeys(("t", "triliun", "trillion"), 12),
}
_COUNT = re.compile(
    r"(?P<number>[0-9.][0-9.,_ ]*?)(e\+?(?P<power>[0-9]{1,2}))? ?(?P<unit>[a-z]*?)"
    r" ?(tokens?|params?|parameters?)?"
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([., _])[0-9]{3}(\1[0-9]{3})*")


def _parts(text: str) -> re.Match[str] | None:
    tidy = " ".join(unicodedata.normalize("NFKC", text[:60]).lower().split())
    match = _COUNT.fullmatch(tidy) if len(text) <= 60 else None
    return match if match and match["unit"] in _POWERS else None


def is_count(text: str) -> bool:
    return _parts(text) is not None


def says_m(text: str) -> bool:
    """M is a million here, as in every model's name, but miliar to an Indonesian reader."""
    return bool((parts := _parts(text)) and parts["unit"] == "m")


def parse_count(text: str) -> int:
    """Read `7B`, `7e9`, `1,5M`, `2 miliar` or `1.000.000`."""
    shown = repr(text[:40])
    unreadable = ValueError(Message("planner.not_a_count", text=shown))
    if not (parts := _parts(text)):
        raise unreadable
    number = parts["number"].strip()
    if _GROUPED.fullmatch(number) and not parts["power"]:
        if parts["unit"] and re.fullmatch(r"[0-9]+[.,][0-9]+", number):
            raise ValueError(Message("planner.ambiguous_count", text=shown))
        number = re.sub(r"\D", "", number)
    elif not re.fullmatch(r"[0-9]+([.,][0-9]*)?|\.[0-9]+", number):
        raise unreadable
    power = int(parts["power"] or 0) + _POWERS[parts["unit"]]
    count = Decimal(number.replace(",", ".")).scaleb(power)
    if count != int(count):
        raise ValueError(Message("planner.fractional_count", text=shown))
    return int(count)


def parse_length(text: str) -> int:
    """A context of `8k` is 8,192 tokens."""
    match = re.fullmatch(r"\s*([0-9]{1,4}) ?k\s*", text, re.IGNORECASE)
    return int(match[1]) * 1024 if match else parse_count(text)


def in_words(count: int) -> Message:
    """Such as `70.6 billion`."""
    for power, word in (12, "trillion"), (9, "billion"), (6, "million"):
        if count >= 10**power:
            return Message(f"planner.count_{word}", number=float(f"{count / 10**power:.3g}"))
    return Message("planner.count_exact", number=count)
