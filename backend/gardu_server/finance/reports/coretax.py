"""Invoices as the XML that Coretax imports."""

import math
import re
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gardu.messages import Message
from gardu_server.core.errors import Conflict, Invalid
from gardu_server.core.months import Month
from gardu_server.core.platform import Tx
from gardu_server.core.tax_ids import HEAD_OFFICE
from gardu_server.finance.invoicing import documents, pdfs, profiles

MAX_INVOICES = 1000  # In one file.
_NO_NPWP = "0" * 16
_ILLEGAL_IN_XML = re.compile("[\ufffe\uffff]")
_ROOT = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "TaxInvoice.xsd",
}


def count_parts(tx: Tx, month: Month) -> int:
    return math.ceil(documents.taxed_invoices(tx, month, 0, 0)[1] / MAX_INVOICES)


def export(tx: Tx, month: Month, part: int) -> tuple[bytes, int]:
    """One file, and how many the month has: none, if it has no invoice to import."""
    seller = profiles.seller(tx.settings)
    if not (seller.npwp and seller.nitku):
        raise Conflict(Message("finance.coretax_needs_npwp"))
    invoices, count = documents.taxed_invoices(tx, month, (part - 1) * MAX_INVOICES, MAX_INVOICES)
    parts = math.ceil(count / MAX_INVOICES)
    if part > max(1, parts):
        raise Invalid("part", Message("finance.no_such_part", parts=max(1, parts)))
    root = Element("TaxInvoiceBulk", _ROOT)
    _fill(root, {"TIN": seller.npwp})
    listed = SubElement(root, "ListOfTaxInvoice")
    for invoice in invoices:
        element = _fill(SubElement(listed, "TaxInvoice"), _head(invoice, seller.nitku))
        _fill(SubElement(SubElement(element, "ListOfGoodService"), "GoodService"), _line(invoice))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True), parts


def _head(invoice: documents.Content, seller_nitku: str) -> dict[str, object]:
    buyer = invoice.buyer
    other_document = "National ID" if buyer.nik else "Other ID"
    return {
        "TaxInvoiceDate": invoice.issued_on,
        "TaxInvoiceOpt": "Normal",
        "TrxCode": invoice.tax_code,
        **dict.fromkeys(("AddInfo", "CustomDoc", "CustomDocMonthYear"), ""),
        "RefDesc": invoice.number,
        "FacilityStamp": "",
        "SellerIDTKU": invoice.seller.nitku or seller_nitku,
        "BuyerTin": buyer.npwp or _NO_NPWP,
        "BuyerDocument": "TIN" if buyer.npwp else other_document,
        "BuyerCountry": "IDN",
        "BuyerDocumentNumber": "" if buyer.npwp else buyer.nik or "-",
        "BuyerName": buyer.name,
        "BuyerAdress": buyer.address or "-",  # Coretax's own spelling.
        "BuyerEmail": buyer.email or "",
        "BuyerIDTKU": buyer.nitku or HEAD_OFFICE,
    }


def _line(invoice: documents.Content) -> dict[str, object]:
    return {
        "Opt": "B",
        "Code": "000000",
        "Name": pdfs.describe(invoice, "id"),
        "Unit": "UM.0033",
        "Price": invoice.price_idr,
        "Qty": 1,
        "TotalDiscount": 0,
        "TaxBase": invoice.price_idr,
        "OtherTaxBase": invoice.dpp_idr,
        "VATRate": invoice.ppn_percent,
        "VAT": invoice.ppn_idr,
        "STLGRate": 0,
        "STLG": 0,
    }


def _fill(parent: Element, children: Mapping[str, object]) -> Element:
    for name, value in children.items():
        SubElement(parent, name).text = _ILLEGAL_IN_XML.sub("\ufffd", str(value))
    return parent
