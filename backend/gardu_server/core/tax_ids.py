"""NPWP, NIK and NITKU as people type them."""

import re
import unicodedata
from typing import Annotated

from pydantic import AfterValidator

from gardu.spec.fields import Note

HEAD_OFFICE = "000000"


def _digits(text: str) -> str:
    tidy = unicodedata.normalize("NFKC", text).lower()
    if re.search(r"[0-9]e\+?[0-9]", tidy):
        raise ValueError("was rounded by a spreadsheet; format the cell as text, and copy it again")
    # Marks that are typed or pasted with it: separators, a spreadsheet's quotes, unseen ones.
    tidy = re.sub(r"[\s.,:/='\"\u2010-\u2015\u2212\u200b-\u200f\u202a-\u202e\ufeff-]", "", tidy)
    digits = re.sub("^(no)?(npwp|nik|nitku)", "", tidy)
    if not re.fullmatch("[0-9]*", digits):
        raise ValueError("may hold only digits, with dots, dashes or spaces between them")
    return digits if digits.strip("0") else ""  # All zeros is how forms say "none".


def _npwp(text: str) -> str | None:
    digits = _digits(text)
    if len(digits) not in (0, 15, 16):
        hint = "; a number of 22 is a NITKU" if len(digits) == 22 else ""
        raise ValueError(
            f"has {len(digits)} digits, and an NPWP has 16, or 15 in its old form{hint}"
        )
    return digits.zfill(16) if digits else None


def _nik(text: str) -> str | None:
    if len(digits := _digits(text)) not in (0, 16):
        raise ValueError(f"has {len(digits)} digits, and a NIK has 16")
    return digits or None


def _nitku(text: str) -> str | None:
    if len(digits := _digits(text)) not in (0, 6, 21, 22):
        raise ValueError(f"has {len(digits)} digits; give all 22, or only the 6 of the branch")
    return digits.zfill(22) if len(digits) > 6 else digits or None


def whole_nitku(npwp: str | None, nitku: str | None) -> str | None:
    """The head office's, unless a branch is named."""
    if npwp is None:
        if nitku:
            raise ValueError("needs the NPWP that it belongs to")
        return None
    if nitku and nitku[:-6] not in ("", npwp):
        raise ValueError(f"must begin with the NPWP, {npwp}")
    return npwp + (nitku or HEAD_OFFICE)[-6:]


Npwp = Annotated[Note, AfterValidator(_npwp)]
Nik = Annotated[Note, AfterValidator(_nik)]
Nitku = Annotated[Note, AfterValidator(_nitku)]
