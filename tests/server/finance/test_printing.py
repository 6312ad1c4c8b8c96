"""Names, addresses and notes in any script that the fonts have."""

import io

from pypdf import PdfReader

from tests.support.money import SELLER, pdf_text
from tests.support.recovery import on_sqlite


def test_other_scripts_are_printed_on_invoices_and_statements(world, customer):
    words = ["北京深度计算", "株式会社さくら", "주식회사", "Nguyễn", "กรุงเทพ"]
    customer.billing.set_profile(name=" ".join(words[:2]), address=" ".join(words[2:]))
    paid = customer.top_up(1000)
    for route in (f"/v1/documents/{paid.invoice_id}/pdf", "/v1/statements/current/pdf"):
        # pypdf reads this font's codes of two bytes as two characters, the first of them NUL.
        printed = pdf_text(customer.http.get(route)).replace("\0", "")
        assert [word for word in words if word not in printed] == []
        assert "?" not in printed


def test_arabic_letters_are_joined(world, customer):
    note = world.finance.credit_invoice(customer.top_up(1000).invoice_id, note="ععع")
    [page] = PdfReader(io.BytesIO(customer.http.get(f"/v1/documents/{note.id}/pdf").content)).pages
    fonts = [font.get_object() for font in page["/Resources"]["/Font"].values()]
    [arabic] = [font for font in fonts if "Arabic" in font["/BaseFont"]]
    # The letter has one shape at the start of a word, one inside it and one at its end.
    assert arabic["/ToUnicode"].get_data().count(b"<0639>") == 3


def test_a_character_that_no_font_has_is_accepted_and_printed_as_its_code_point(new_world):
    world = new_world(**SELLER | {"seller_name": "Gardu ⚡"})
    customer = world.customer(0, "Roket 🚀")
    # The dashboard and the CLI send the name back with whatever else has changed.
    customer.billing.set_profile(name=customer.billing.profile().name, address="Jalan 🌴")
    invoice = customer.http.get(f"/v1/documents/{customer.top_up(1000).invoice_id}/pdf")
    for printed in ("Gardu [U+26A1]", "Roket [U+1F680]", "Jalan [U+1F334]"):
        assert printed in pdf_text(invoice)


@on_sqlite
def test_a_line_in_another_script_leaves_the_next_one_in_its_own_font(new_world):
    world = new_world(**SELLER | {"seller_address": "東京都千代田区"})
    customer = world.customer(0)
    invoice = customer.http.get(f"/v1/documents/{customer.top_up(1000).invoice_id}/pdf")
    assert "NPWP 0013121660091000 NITKU" in pdf_text(invoice)
