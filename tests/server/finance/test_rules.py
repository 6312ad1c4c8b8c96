"""Amounts in words, signatures, months and identity numbers, against published values."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import ValidationError

from gardu import InputError
from gardu_server.core.months import month_of
from gardu_server.core.settings import load_settings
from gardu_server.finance.invoicing import number_words
from gardu_server.finance.invoicing.profiles import ProfileIn
from gardu_server.finance.payments import midtrans


@pytest.mark.parametrize(
    ("amount", "indonesian", "english"),
    [
        (0, "nol", "zero"),
        (10, "sepuluh", "ten"),
        (11, "sebelas", "eleven"),
        (19, "sembilan belas", "nineteen"),
        (21, "dua puluh satu", "twenty-one"),
        (100, "seratus", "one hundred"),
        (1000, "seribu", "one thousand"),
        (101_000, "seratus satu ribu", "one hundred one thousand"),
        (1_001_000, "satu juta seribu", "one million one thousand"),
        (1_110_000, "satu juta seratus sepuluh ribu", "one million one hundred ten thousand"),
        (2_000_000_015, "dua miliar lima belas", "two billion fifteen"),
        (10**12, "satu triliun", "one trillion"),
    ],
)
def test_amounts_in_words(amount, indonesian, english):
    assert number_words.rupiah(amount, "id") == f"{indonesian} rupiah"
    assert number_words.rupiah(amount, "en") == f"{english} rupiah"


def test_the_signature_of_a_notification():
    assert midtrans.signature("TOPUP-0001", "200", "1110000.00", "example-server-key") == (
        "1731e65df70eaa06b1e86ed8bd401085cb0afc7b333727c3ba1e0aa286d5abba"
        "bbf47bd8a73821e73c047040c15d59669fee0ddc37888dbeed4866fa0c2eacf1"
    )


@pytest.mark.parametrize(("zone", "hour"), [("Jakarta", 17), ("Makassar", 16), ("Jayapura", 15)])
def test_a_month_is_cut_in_the_operators_zone(zone, hour):
    month = month_of(datetime(2026, 12, 31, hour, tzinfo=UTC), ZoneInfo(f"Asia/{zone}"))
    assert month == (
        "2027-01",
        datetime(2026, 12, 31, hour, tzinfo=UTC),
        datetime(2027, 1, 31, hour, tzinfo=UTC),
    )


@pytest.mark.parametrize(
    "typed",
    [
        "01.312.166.0-091.000",
        "013121660091000",
        "0013121660091000",
        " 0013 1216 6009 1000\u00a0",
        "NPWP: 01.312.166.0\u2013091.000",
        "'0013121660091000",
        '="0013121660091000"',
        "\u202a\uff10013121660091000\u202c",
    ],
)
def test_an_npwp_is_read_as_people_type_it(typed):
    assert ProfileIn(npwp=typed).npwp == "0013121660091000"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"npwp": "1,31217E+13"}, "rounded by a spreadsheet"),
        ({"npwp": 13121660091000}, "has 14 digits"),
        ({"npwp": "0013121660091000000000"}, "is a NITKU"),
        ({"npwp": "O1.312.166.0-091.000"}, "only digits"),
        ({"nik": "317101010190000"}, "a NIK has 16"),
        ({"nitku": "000001"}, "needs the NPWP"),
        ({"npwp": "0013121660091000", "nitku": "0099999999999999000001"}, "must begin with"),
        ({"buyer_type": "government"}, "is required of a buyer that collects"),
        ({"email": "a@example.com,b@example.com"}, "not an email"),
    ],
)
def test_a_wrong_number_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        ProfileIn(**fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SELLER_NPWP", "123"),
        ("SELLER_NITKU", "000001"),
        ("MIDTRANS_ENVIRONMENT", "live"),
        ("SMTP_URL", "smtp://me:secret@mail.example.com"),
        ("WEBHOOK_ALLOWED_NETWORKS", "intranet"),
    ],
)
def test_a_bad_billing_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"GARDU_{name}", value)
    with pytest.raises(InputError, match=f"GARDU_{name}: ") as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)
