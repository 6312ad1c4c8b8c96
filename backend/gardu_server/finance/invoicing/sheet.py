"""An A4 page, its fonts, and the parts that every document is laid out from."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path

import fontpkg
import uharfbuzz
from fpdf import FPDF, FontFace
from fpdf.enums import TableBordersLayout, XPos, YPos
from noto_cjk_sans_jp_regular import FONT_PATH as _CJK

from gardu.messages import Language, Message
from gardu.models import Party

_INK = 25, 30, 36
_GREY = 100, 108, 118
_RULE = 208, 213, 220
_WASH = 241, 244, 246
_ACCENT = 14, 94, 111
_MARGIN_MM, _LINE_MM = 20, 5
_Color = tuple[int, int, int]
Text = Message | str
Row = Sequence[Text]
_SOURCE_SANS = files("font_source_sans_pro") / "files"
REGULAR = Path(str(_SOURCE_SANS / "SourceSansPro-Regular.ttf"))
BOLD = Path(str(_SOURCE_SANS / "SourceSansPro-Semibold.ttf"))


class Sheet(FPDF):
    def __init__(self, title: Message, name: str, language: Language, made_at: datetime) -> None:
        super().__init__(format="A4")
        self._heading, self._name, self._language = title.render(language), name, language
        self.add_font("text", "", REGULAR)
        self.add_font("text", "B", BOLD)
        self._fallback_fonts: list[Path] = []
        self.set_creation_date(made_at)  # So that the same document is the same bytes.
        self.set_title(f"{self._heading} {name}")
        self.set_lang(language)
        self.alias_nb_pages("\x00")  # The default, "{nb}", could be in someone's name.
        self.set_margins(_MARGIN_MM, _MARGIN_MM)
        self.set_auto_page_break(True, _MARGIN_MM + 5)
        self.c_margin = 0
        self.set_draw_color(*_RULE)
        self.add_page()

    def footer(self) -> None:
        self.set_y(-_MARGIN_MM + 3)
        self._style(8, color=_GREY)
        self.cell(self.epw / 2, _LINE_MM, f"{self._heading} {self._name}")
        page = Message("finance.pdf_page", number=self.page_no())
        self.cell(0, _LINE_MM, self._render(page), align="R")

    def letterhead(
        self, seller: Party, buyer_heading: Text, buyer: Party, facts: Sequence[Row]
    ) -> None:
        left_mm = self.epw * 0.52

        self._party(seller, left_mm, 14)
        seller_end = self.y
        self.set_xy(self.l_margin + left_mm, self.t_margin - 1)
        self._style(20, bold=True, color=_ACCENT)
        self.cell(0, 9, self._heading, align="R", new_x=XPos.LEFT, new_y=YPos.NEXT)
        self._style(11)
        self.cell(0, 6, self._name, align="R")
        self.set_y(max(seller_end, self.y + 6) + 4)
        self.line(self.l_margin, self.y, self.w - self.r_margin, self.y)

        below = self.y + 6
        self.set_y(below)
        self._lines(buyer_heading, left_mm, 9, color=_GREY)
        self._party(buyer, left_mm - 8, 11)
        buyer_end = self.y
        self.set_y(below)
        for label, value in facts:
            self.set_x(self.l_margin + left_mm)
            self._style(9.5, color=_GREY)
            self.cell(26, _LINE_MM, self._render(label))
            self._style(9.5)
            self.multi_cell(0, _LINE_MM, self._printable(value), align="R", new_y=YPos.NEXT)
        self.set_y(max(buyer_end, self.y) + 8)

    def grid(
        self, headings: Row, rows: Sequence[Row], widths: Sequence[int], bold: Sequence[int] = ()
    ) -> None:
        """The first column is text, and the others figures. `bold` has indexes into `rows`."""
        self._style(10)
        strong = {number % len(rows) for number in bold}
        with self.table(
            col_widths=tuple(widths),
            text_align=("LEFT", *["RIGHT"] * (len(widths) - 1)),
            borders_layout=TableBordersLayout.HORIZONTAL_LINES,
            headings_style=FontFace(emphasis="BOLD", fill_color=_WASH),
            line_height=_LINE_MM,
            padding=(1, 2),
        ) as table:
            table.row([self._render(heading) for heading in headings])
            for number, row in enumerate(rows):
                face = FontFace(emphasis="BOLD") if number in strong else None
                table.row([self._printable(cell) for cell in row], style=face)
        self.ln(6)

    def remark(self, heading: Text, text: Text) -> None:
        if self.will_page_break(3 * _LINE_MM):
            self.add_page()
        self._lines(heading, self.epw, 9, color=_GREY)
        self._lines(text, self.epw, 10)
        self.ln(3)

    def small_print(self, text: Text) -> None:
        self._lines(text, self.epw, 8.5, color=_GREY)

    def stamp_box(self, text: str) -> None:
        if self.will_page_break(36):
            self.add_page()
        left, top = self.w - self.r_margin - 36, self.y + 4
        self.set_dash_pattern(1, 1)
        self.rect(left, top, 36, 30)
        self.set_dash_pattern()
        self.set_xy(left, top + 10)
        self._style(9, color=_GREY)
        self.multi_cell(36, _LINE_MM, text, align="C")

    def _party(self, party: Party, width_mm: float, size: float) -> None:
        self._lines(party.name, width_mm, size, bold=True)
        numbers = {
            "NPWP": party.npwp,
            "NITKU": party.nitku,
            "NIK": None if party.npwp else party.nik,
        }
        named = [f"{name} {number}" for name, number in numbers.items() if number]
        for line in filter(None, [party.address, *named, party.email]):
            self._lines(line, width_mm, 9.5)

    def _lines(
        self, text: Text, width_mm: float, size: float, *, bold: bool = False, color: _Color = _INK
    ) -> None:
        self._style(size, bold=bold, color=color)
        height_mm = max(_LINE_MM - 0.4, size / 2)
        line = self._printable(text)
        self.multi_cell(width_mm, height_mm, line, align="L", new_x=XPos.LMARGIN, new_y=YPos.NEXT)

    def _style(self, size: float, *, bold: bool = False, color: _Color = _INK) -> None:
        self.set_font("text", "B" if bold else "", size)
        self.set_text_color(*color)

    def _render(self, text: Text) -> str:
        return text.render(self._language) if isinstance(text, Message) else text

    def _printable(self, text: Text) -> str:
        """Load the fonts that it needs. A character that none has is written as its code point."""
        printed = []
        for character in unicodedata.normalize("NFC", self._render(text)):
            font = _font_for(character)
            if font and font != REGULAR and font not in self._fallback_fonts:
                self._add_fallback(font)
            printed.append(character if font else f"[U+{ord(character):04X}]")
        if self._fallback_fonts:
            # After a line that begins in a fallback font, fpdf2 2.9 goes on in the font that the
            # page had before. Writing nothing gives the page the right one first.
            self.text(self.x, self.y, "")
        return "".join(printed)

    def _add_fallback(self, font: Path) -> None:
        """Only when it is needed: a large font takes many times as long as the rest of a page."""
        self._fallback_fonts.append(font)
        families = [f"fallback{number}" for number in range(len(self._fallback_fonts))]
        self.add_font(families[-1], "", font)
        self.set_fallback_fonts(families, exact_match=False)  # They have no bold.
        # Arabic joins and runs leftwards, and Thai stacks its marks. Latin is to look as it does.
        self.set_text_shaping(True, features={"kern": False, "liga": False})


@cache
def _characters_by_font() -> dict[Path, frozenset[int]]:
    """In order of preference. The Japanese font has all of Chinese and Korean too."""
    noto = [fontpkg.path(name) for name in ("Noto Sans Arabic", "Noto Sans Thai", "Noto Sans")]
    return {
        font: frozenset(uharfbuzz.Face(uharfbuzz.Blob.from_file_path(font)).unicodes)
        for font in (REGULAR, *noto, Path(str(_CJK)))
    }


def _font_for(character: str) -> Path | None:
    if " " <= character <= "~":
        return REGULAR
    for font, characters in _characters_by_font().items():
        if ord(character) in characters:
            return font
    return None
