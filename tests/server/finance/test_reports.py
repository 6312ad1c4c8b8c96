"""Usage reports, exports and the operator's figures."""

import csv
import io
import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gardu.protocol.agent import GpuSample
from gardu_server.core import paging
from gardu_server.finance.reports import coretax, csv_writer
from gardu_server.fleet import capacity
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.serving import tokens
from tests.support.money import run, wib
from tests.support.world import Node

NAME = "=HYPERLINK(1);@x,-2+3"


def excel(answer):
    assert answer.content.startswith(b"\xef\xbb\xbf"), answer.text
    assert answer.content.count(b"\r\n") == answer.content.count(b"\n")
    return list(csv.DictReader(io.StringIO(answer.content.decode("utf-8-sig")), delimiter=";"))


@pytest.fixture
def busy(world, customer, monkeypatch):
    """A month with a job across midnight that reports power, a refund and other charges."""
    monkeypatch.setattr(paging, "BATCH_ROWS", 2)
    customer.client.create_project("lab")
    customer.set_terms(discount_percent=50)
    customer.credit(5000)
    customer.top_up(1_000_000)
    world.go_to(wib(2027, 1, 15, 23, 30))
    job = run(customer, 7200, name=NAME, project="lab", labels={"team": "Ñ;=1", "run": "007"})
    sample = GpuSample(
        device=0, age_ms=0, seconds=7200, energy_joules=7.2e6, attempt_id=job.attempts[0].id
    )
    world.write(telemetry.record, "n0", [sample], {sample.attempt_id: telemetry.Owner(job.id, 0)})
    run(customer, 1800, name="0012345678901234567", labels={"team": "b"})
    job_id = customer.start(command="polite")
    world.run_for(360, 360)
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt")
    world.settle()
    customer.cancel(job_id)
    customer.reserve(price_idr=3000, duration="30d", gpus_per_node=1)
    world.write(
        tokens.record,
        customer.org_id,
        tokens.Tariff("m", 10**6, 0),
        {"requests": 1, "input_tokens": 70, "output_tokens": 0},
    )
    tokens.collect_due(world.platform)
    return customer


def test_usage_adds_up_however_it_is_grouped(busy):
    def groups(group_by):
        used = busy.client.usage(group_by=group_by)
        assert (used.cost_idr, used.refunded_idr, used.energy_kwh) == (
            96_200,
            3700,
            pytest.approx(2),
        )
        for figure in ("gpu_seconds", "cost_idr", "refunded_idr"):
            assert sum(getattr(group, figure) for group in used.groups) == getattr(used, figure)
        return {
            g.name or g.key: (g.cost_idr, g.energy_kwh and round(g.energy_kwh, 6))
            for g in used.groups
        }

    assert groups("day") == {"2027-01-15": (18_500, 0.5), "2027-01-16": (77_700, 1.5)}
    assert groups("project") == {"lab": (74_000, 2), "default": (22_200, None)}
    assert groups("label:team") == {"Ñ;=1": (74_000, 2), "b": (18_500, None), "": (3700, None)}
    assert list(groups("label")) == ["", "run=007, team=Ñ;=1", "team=b"]
    assert (groups("member"), groups("gpu_type")) == ({"Owner": (96_200, 2)}, {"cpu": (96_200, 2)})
    assert groups("job")[NAME] == (74_000, 2)
    assert busy.http.get("/v1/usage?group_by=colour").status_code == 422


def test_the_excel_exports_add_up_and_hold_no_formula(world, busy):
    used = excel(busy.http.get("/v1/exports/usage.csv"))
    assert [(row["date"], row["gpu_hours"], row["energy_kwh"]) for row in used[:2]] == [
        ("2027-01-15", "0,500000", "0,500000"),
        ("2027-01-16", "1,500000", "1,500000"),
    ]
    assert [row["job_name"] for row in used[1:3]] == [
        "'=HYPERLINK(1);'@x,'-2+3",
        "'0012345678901234567",
    ]
    assert sum(int(row["cost_idr"]) for row in used) == 96_200
    entries = excel(busy.http.get("/v1/exports/wallet.csv?month=2027-01"))
    assert (
        sum(int(row["amount_idr"]) for row in entries)
        == busy.billing.statement().closing_balance_idr
    )
    assert excel(busy.http.get("/v1/exports/wallet.csv?month=2026-12")) == []

    journal = excel(world.admin.get("/v1/admin/exports/journal.csv"))
    for line in world.finance.report().trial_balance:
        assert (
            sum(int(row["amount_idr"]) for row in journal if row["debit"] == line.account)
            == line.debit_idr
        )
    busy.billing.set_profile(npwp="0013121660091000")
    world.finance.reissue_invoice("INV/2027/1", note="+62 call")
    register = excel(world.admin.get("/v1/admin/exports/documents.csv"))
    assert [(row["kind"], row["ppn_idr"]) for row in register[2:]] == [
        ("credit_note", "-110000"),
        ("invoice", "110000"),
    ]
    assert (register[-1]["npwp"], register[-1]["note"]) == ("'0013121660091000", "'+62 call")


@pytest.mark.parametrize("text", ["=1", " +1", "\t-1", "@a", "a,=1", 'a;"=1', "a\n=1", "\uff1d1"])
def test_text_starts_no_formula_under_either_separator(text):
    for write in (csv_writer.for_excel, csv_writer.for_programs):
        written = b"".join(write([["x", text]])).decode()
        assert not re.search(r'[,;\n][\s"]*[=+@\uff1d-]', written)


def valid_focus_rows(file):
    toolkit = Path(sys.executable).with_name("focus-toolkit")
    checked = subprocess.run(
        [toolkit, "validate", file, "--dataset", "cost-and-usage"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
    return list(csv.DictReader(file.read_text().splitlines()))


def test_a_month_with_nothing_in_it_gives_valid_files_and_none_for_coretax(
    world, customer, tmp_path
):
    [row] = valid_focus_rows(customer.billing.export("focus", tmp_path, month="2026-12"))
    assert (row["BilledCost"], row["ChargePeriodEnd"]) == ("0", "2026-12-31T17:00:00Z")
    assert world.finance.export("coretax", tmp_path) == []
    for http, route, first_column in (
        (customer.http, "/v1/exports/usage.csv", "date"),
        (customer.http, "/v1/exports/wallet.csv", "time"),
        (world.admin, "/v1/admin/exports/journal.csv", "time"),
        (world.admin, "/v1/admin/exports/documents.csv", "date"),
    ):
        [heading] = http.get(route).content.decode("utf-8-sig").splitlines()
        assert heading.startswith(f"{first_column};")


def test_the_focus_export_passes_the_toolkit_and_sums_to_the_paid_cost(busy, tmp_path):
    rows = valid_focus_rows(busy.billing.export("focus", tmp_path))
    assert {row["ChargeCategory"] for row in rows} == {"Usage", "Purchase", "Tax", "Credit"}
    assert sum(int(row["BilledCost"]) for row in rows) == 1_110_000 - busy.wallet().balance_idr
    first = rows[0]
    assert (first["BillingPeriodStart"], first["BilledCost"], first["ListCost"]) == (
        "2026-12-31T17:00:00Z",
        "18500",
        "37000",
    )
    assert json.loads(first["Tags"]) == {"run": "007", "team": "Ñ;=1"}


def test_the_coretax_file_has_its_elements_in_order(world, monkeypatch, tmp_path):
    profiles = [
        {
            "name": "PT <A> & B",
            "npwp": "01.312.166.0-091.000",
            "address": "Bandung",
            "email": "a@example.com",
        },
        {"nik": "3171 0101 0190 0001"},
        {},
        {"nitku": "0013121660091000000003", "buyer_type": "collector"},
    ]
    for profile in profiles:
        customer = world.customer(0)
        customer.billing.set_profile(**profile)
        last = customer.top_up(1_000_000)
    world.finance.reissue_invoice(last.invoice_id, note="Again")
    monkeypatch.setattr(coretax, "MAX_INVOICES", 3)
    roots = [
        ElementTree.parse(file).getroot() for file in world.finance.export("coretax", tmp_path)
    ]
    assert [(root.tag, root[0].tag, root[0].text, len(root[1])) for root in roots] == [
        ("TaxInvoiceBulk", "TIN", "0013121660091000", count) for count in (3, 1)
    ]
    invoices = [
        invoice for root in roots for invoice in root.iterfind("ListOfTaxInvoice/TaxInvoice")
    ]
    assert [(child.tag, child.text) for child in invoices[0]][:-1] == [
        *(("TaxInvoiceDate", "2027-01-15"), ("TaxInvoiceOpt", "Normal"), ("TrxCode", "04")),
        *(("AddInfo", None), ("CustomDoc", None), ("CustomDocMonthYear", None)),
        *(
            ("RefDesc", "INV/2027/000001"),
            ("FacilityStamp", None),
            ("SellerIDTKU", "0013121660091000000000"),
        ),
        *(("BuyerTin", "0013121660091000"), ("BuyerDocument", "TIN"), ("BuyerCountry", "IDN")),
        *(("BuyerDocumentNumber", None), ("BuyerName", "PT <A> & B"), ("BuyerAdress", "Bandung")),
        *(("BuyerEmail", "a@example.com"), ("BuyerIDTKU", "0013121660091000000000")),
    ]
    assert [
        (child.tag, child.text) for child in invoices[0].find("ListOfGoodService/GoodService")
    ] == [
        *(
            ("Opt", "B"),
            ("Code", "000000"),
            ("Name", "Isi saldo layanan komputasi GPU"),
            ("Unit", "UM.0033"),
        ),
        *(("Price", "1000000"), ("Qty", "1"), ("TotalDiscount", "0"), ("TaxBase", "1000000")),
        *(
            ("OtherTaxBase", "916667"),
            ("VATRate", "12"),
            ("VAT", "110000"),
            ("STLGRate", "0"),
            ("STLG", "0"),
        ),
    ]
    names = "TrxCode", "BuyerTin", "BuyerDocument", "BuyerDocumentNumber", "BuyerIDTKU"
    assert [tuple(map(invoice.findtext, names)) for invoice in invoices[1:]] == [
        ("04", "0" * 16, "National ID", "3171010101900001", "000000"),
        ("04", "0" * 16, "Other ID", "-", "000000"),
        ("03", "0013121660091000", "TIN", "", "0013121660091000000003"),
    ]


def test_the_operators_month(world, busy):
    world.nodes.append(Node(world, "new", 8))
    world.now = wib(2027, 1, 31, 23)
    capacity.record(world.platform)
    world.go_to(wib(2027, 2, 2))
    report = world.finance.report("2027-01")
    assert report.charges_by_kind_idr == {
        "usage": 96_200,
        "reservation": 3000,
        "storage": 0,
        "tokens": 70,
    }
    assert (report.refunds_idr, report.promo_spent_idr, report.revenue_idr) == (3700, 5000, 89_162)
    assert (report.deferred_revenue_idr, report.ppn_owed_idr, report.unearned_reservations_idr) == (
        909_430,
        110_000,
        1408,
    )
    [cpu] = report.utilisation
    assert (cpu.used_gpu_hours, cpu.fleet_gpu_hours, cpu.percent) == (2.6, 16 * 384.5 + 8, 0.04)
    february = world.finance.report()
    assert [line.opening_idr for line in february.trial_balance] == [
        line.closing_idr for line in report.trial_balance
    ]
    assert (february.revenue_idr, february.utilisation[0].fleet_gpu_hours) == (100, 24 * 24)


def test_days_follow_a_zone_whose_clocks_change(new_world):
    start = datetime(2027, 3, 27, 22, tzinfo=UTC)
    customer = new_world(start=start, time_zone="Europe/Amsterdam", hold_seconds="2d").customer()
    run(customer, 26 * 3600)
    assert [group.gpu_hours for group in customer.client.usage(group_by="day").groups] == [1, 23, 2]
