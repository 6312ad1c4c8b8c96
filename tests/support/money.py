import io
from datetime import datetime
from zoneinfo import ZoneInfo

from pypdf import PdfReader

SELLER = {
    "seller_name": "PT Contoh Gardu",
    "seller_address": "Jl. Contoh No. 1, Jakarta",
    "seller_npwp": "01.312.166.0-091.000",
    "seller_pkp": True,
    "seller_bank_account": "Bank Contoh 123-456-7890",
}


def wib(*parts):
    return datetime(*parts, tzinfo=ZoneInfo("Asia/Jakarta"))


def pdf_text(answer):
    assert answer.headers["Content-Type"] == "application/pdf", answer.text
    pages = PdfReader(io.BytesIO(answer.content)).pages
    return " ".join(" ".join(page.extract_text() for page in pages).split())


def run(customer, seconds, **spec):
    """A job that runs so long, and succeeds."""
    job_id = customer.start(**spec)
    customer.world.run_for(seconds, seconds)
    customer.world.finish(job_id)
    return customer.job(job_id)
