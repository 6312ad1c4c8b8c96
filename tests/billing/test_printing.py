"""Names, addresses and notes in any script that the fonts have."""

import io

import pytest
from pypdf import PdfReader

from gardu import ApiError
from tests.support.money import SELLER, pdf_text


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


def test_what_no_font_has_is_refused_where_it_is_entered(world, customer):
    waiting, paid = customer.billing.create_top_up(1000), customer.top_up(1000)
    for field, enter in {
        "name": lambda text: customer.billing.set_profile(name=text),
        "address": lambda text: customer.billing.set_profile(address=text),
        "note": lambda text: world.finance.credit_invoice(paid.invoice_id, note=text),
        "reference": lambda text: world.finance.confirm_top_up(waiting.id, reference=text),
    }.items():
        with pytest.raises(ApiError, match=rf"{field}: has 🚀 \(U\+1F680\), which cannot be"):
            enter("Roket 🚀")


def test_a_stored_character_that_no_font_has_is_printed_as_its_code_point(world):
    customer = world.customer(0, "Roket 🚀")
    invoice = customer.http.get(f"/v1/documents/{customer.top_up(1000).invoice_id}/pdf")
    assert "Roket [U+1F680]" in pdf_text(invoice)


def test_a_line_in_another_script_leaves_the_next_one_in_its_own_font(new_world):
    world = new_world(**SELLER | {"seller_address": "東京都千代田区"})
    customer = world.customer(0)
    invoice = customer.http.get(f"/v1/documents/{customer.top_up(1000).invoice_id}/pdf")
    assert "NPWP 0013121660091000 NITKU" in pdf_text(invoice)
