"""An amount spelled out (terbilang), as an Indonesian invoice must have it."""

from gardu.messages import Language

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


def rupiah(amount_idr: int, language: Language) -> str:
    spell = _indonesian if language == "id" else _english
    return f"{spell(amount_idr)} rupiah"


def _indonesian(number: int) -> str:
    if number < 12:
        return _SATUAN.split()[number]
    if number < 20:
        return f"{_indonesian(number - 10)} belas"
    size, name = next(((size, name) for size, name, _ in _SCALES if number >= size), (10, "puluh"))
    count, rest = divmod(number, size)
    head = f"se{name}" if count == 1 and size <= 1000 else f"{_indonesian(count)} {name}"
    return f"{head} {_indonesian(rest)}" if rest else head


def _english(number: int) -> str:
    if number < 20:
        return _ONES.split()[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS.split()[tens] + (f"-{_english(rest)}" if rest else "")
    size, name = next((size, name) for size, _, name in _SCALES if number >= size)
    count, rest = divmod(number, size)
    return f"{_english(count)} {name}" + (f" {_english(rest)}" if rest else "")
