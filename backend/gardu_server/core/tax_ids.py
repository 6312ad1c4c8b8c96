"""Indonesian tax ids as they are typed: NPWP (taxpayer), NIK (person) and NITKU (branch)."""

import re
import unicodedata
from typing import Annotated

from pydantic import AfterValidator

from gardu.messages import Message
from gardu.spec.fields import Note

HEAD_OFFICE = "000000"


def _digits(text: str) -> str:
    tidy = unicodedata.normalize("NFKC", text).lower()
    if re.search(r"[0-9]e\+?[0-9]", tidy):
        raise ValueError(Message("core.tax_id_rounded"))
    # Marks that are typed or pasted with it: separators, a spreadsheet's quotes, invisible ones.
    tidy = re.sub(r"[\s.,:/='\"\u2010-\u2015\u2212\u200b-\u200f\u202a-\u202e\ufeff-]", "", tidy)
    digits = re.sub("^(no)?(npwp|nik|nitku)", "", tidy)
    if not re.fullmatch("[0-9]*", digits):
        raise ValueError(Message("core.tax_id_not_digits"))
    return digits if digits.strip("0") else ""  # All zeros is how forms say "none".


def _npwp(text: str) -> str | None:
    digits = _digits(text)
    if len(digits) == 22:
        raise ValueError(Message("core.npwp_is_nitku"))
    if len(digits) not in (0, 15, 16):
        raise ValueError(Message("core.npwp_length", digits=len(digits)))
    return digits.zfill(16) if digits else None


def _nik(text: str) -> str | None:
    digits = _digits(text)
    if len(digits) not in (0, 16):
        raise ValueError(Message("core.nik_length", digits=len(digits)))
    return digits or None


def _nitku(text: str) -> str | None:
    digits = _digits(text)
    if len(digits) not in (0, 6, 21, 22):
        raise ValueError(Message("core.nitku_length", digits=len(digits)))
    return digits.zfill(22) if len(digits) > 6 else digits or None


def whole_nitku(npwp: str | None, nitku: str | None) -> str | None:
    """The head office's, unless a branch is named."""
    if npwp is None:
        if nitku:
            raise ValueError(Message("core.nitku_needs_npwp"))
        return None
    if nitku and nitku[:-6] not in ("", npwp):
        raise ValueError(Message("core.nitku_of_other_npwp", npwp=npwp))
    return npwp + (nitku or HEAD_OFFICE)[-6:]


Npwp = Annotated[Note, AfterValidator(_npwp)]
Nik = Annotated[Note, AfterValidator(_nik)]
Nitku = Annotated[Note, AfterValidator(_nitku)]
