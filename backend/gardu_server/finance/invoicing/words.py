"""Amounts, dates and durations in Indonesian and in English."""

from datetime import date, datetime
from typing import TypeVar

from gardu.models import Language

_Said = TypeVar("_Said")

_SATUAN = "nol satu dua tiga empat lima enam tujuh delapan sembilan sepuluh sebelas"
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = (
    (10**15, "kuadriliun", "quadrillion"),
    (10**12, "triliun", "trillion"),
    (10**9, "miliar", "billion"),
    (10**6, "juta", "million"),
    (1000, "ribu", "thousand"),
    (100, "ratus", "hundred"),
)
_BULAN = "Januari Februari Maret April Mei Juni Juli Agustus September Oktober November Desember"
_MONTHS = "January February March April May June July August September October November December"
_UNITS = ((86400, "hari", "day"), (3600, "jam", "hour"), (60, "menit", "minute"))


def pick(language: Language, indonesian: _Said, english: _Said) -> _Said:
    return indonesian if language == "id" else english


def amount(amount_idr: int, language: Language) -> str:
    return f"{pick(language, _terbilang, _spelled)(amount_idr)} rupiah"


def _terbilang(number: int) -> str:
    if number < 12:
        return _SATUAN.split()[number]
    if number < 20:
        return f"{_terbilang(number - 10)} belas"
    size, name = next(((size, name) for size, name, _ in _SCALES if number >= size), (10, "puluh"))
    count, rest = divmod(number, size)
    head = f"se{name}" if count == 1 and size <= 1000 else f"{_terbilang(count)} {name}"
    return f"{head} {_terbilang(rest)}" if rest else head


def _spelled(number: int) -> str:
    if number < 20:
        return _ONES.split()[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS.split()[tens] + (f"-{_spelled(rest)}" if rest else "")
    size, name = next((size, name) for size, _, name in _SCALES if number >= size)
    count, rest = divmod(number, size)
    return f"{_spelled(count)} {name}" + (f" {_spelled(rest)}" if rest else "")


def month(name: str, language: Language) -> str:
    """From 2027-01."""
    year, number = map(int, name.split("-"))
    return f"{pick(language, _BULAN, _MONTHS).split()[number - 1]} {year}"


def day(when: date, language: Language) -> str:
    return f"{when.day} {month(f'{when:%Y-%m}', language)}"


def moment(when: datetime, language: Language) -> str:
    return f"{day(when, language)}, {when:{pick(language, '%H.%M', '%H:%M')} %Z}"


def duration(seconds: int, language: Language) -> str:
    """Its two largest units, rounded down."""
    said: list[str] = []
    for size, satuan, unit in _UNITS:
        count, seconds = divmod(seconds, size)
        if count or (size == 60 and not said):
            said.append(f"{count} {pick(language, satuan, unit + 's' * (count != 1))}")
    return " ".join(said[:2])


def decimal(number: float, places: int) -> str:
    """With the same marks as the rupiah beside it, in either language."""
    return f"{number:,.{places}f}".translate(str.maketrans(",.", ".,"))
