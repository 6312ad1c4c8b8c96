"""The fonts of the PDF documents."""

from functools import cache
from importlib.resources import files
from pathlib import Path

import fontpkg
import uharfbuzz
from noto_cjk_sans_jp_regular import FONT_PATH as _CJK

_SOURCE_SANS = files("font_source_sans_pro") / "files"
REGULAR = Path(str(_SOURCE_SANS / "SourceSansPro-Regular.ttf"))
BOLD = Path(str(_SOURCE_SANS / "SourceSansPro-Semibold.ttf"))


@cache
def _characters_by_font() -> dict[Path, frozenset[int]]:
    """In order of preference. The Japanese font has all of Chinese and Korean too."""
    noto = [fontpkg.path(name) for name in ("Noto Sans Arabic", "Noto Sans Thai", "Noto Sans")]
    return {
        font: frozenset(uharfbuzz.Face(uharfbuzz.Blob.from_file_path(font)).unicodes)
        for font in (REGULAR, *noto, Path(str(_CJK)))
    }


def font_for(character: str) -> Path | None:
    if " " <= character <= "~":
        return REGULAR
    for font, characters in _characters_by_font().items():
        if ord(character) in characters:
            return font
    return None
