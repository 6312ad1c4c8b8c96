"""Tax, words and identity numbers, against published values."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gardu import InputError
from gardu_server.billing.metering.rules import Terms, lasts_seconds
from gardu_server.billing.taxes import tax
from gardu_server.billing.taxes.rates import BUILT_IN
from gardu_server.core.months import month_of
from gardu_server.core.settings import load_settings
from gardu_server.finance.invoicing import number_words
from gardu_server.finance.invoicing.profiles import ProfileIn
from gardu_server.finance.payments import midtrans


def levy(price_idr, buyer_type="regular", is_pkp=True):
    return tax.levy(price_idr, BUILT_IN, buyer_type, is_pkp=is_pkp)


@pytest.mark.parametrize(
    ("price", "dpp", "ppn", "total"),
    [
        (1_000_000, 916_667, 110_000, 1_110_000),
        (123_457, 113_169, 13_580, 137_037),
        (100_041, 91_704, 11_004, 111_045),
        (100_050, 91_713, 11_006, 111_056),
        (4_504_505, 4_129_130, 495_496, 5_000_001),
        (9_009_009, 8_258_258, 990_991, 10_000_000),
    ],
)
def test_ppn_is_twelve_percent_of_eleven_twelfths(price, dpp, ppn, total):
    found = levy(price)
    assert (found.dpp_idr, found.ppn_idr, found.total_idr) == (dpp, ppn, total)


@given(st.integers(1, 10**13))
def test_ppn_has_the_integer_form_and_a_total_gives_its_price_back(price):
    dpp = (11 * price + 6) // 12
    assert (levy(price).dpp_idr, levy(price).ppn_idr) == (dpp, (12 * dpp + 50) // 100)
    assert levy(10**13).price_within_idr(levy(price).total_idr) == price


def test_ppn_differs_from_a_flat_rate_by_one_rupiah_for_few_prices():
    gaps = [levy(price).ppn_idr - (11 * price + 50) // 100 for price in range(1, 3001)]
    assert (max(map(abs, gaps)), round(100 * sum(map(bool, gaps)) / len(gaps), 1)) == (1, 2.7)


def test_the_transaction_code_says_who_collects():
    found = [levy(1_000_000, kind) for kind in ("regular", "government", "collector")]
    assert [(of.tax_code, of.payable_idr) for of in found] == [
        ("04", 1_110_000),
        ("02", 1_000_000),
        ("03", 1_000_000),
    ]
    untaxed = levy(1_000_000, "government", is_pkp=False)
    assert (untaxed.tax_code, untaxed.dpp_idr, untaxed.total_idr) == (None, 0, 1_000_000)


def test_meterai_and_qris_thresholds():
    assert [
        tax.meterai_idr(levy(price).total_idr, BUILT_IN) for price in (4_504_504, 4_504_505)
    ] == [0, 10_000]
    assert tax.meterai_idr(5_000_000, BUILT_IN) == 0
    assert levy(10**9).price_within_idr(BUILT_IN.qris_limit_idr) == 9_009_009


def test_pph23_is_two_percent_of_the_price_rounded_either_way():
    assert tax.splits(levy(1_000_000), BUILT_IN) == {1_110_000: (0, 0), 1_090_000: (20_000, 0)}
    assert sorted(tax.splits(levy(100_041), BUILT_IN).values()) == [(0, 0), (2000, 0), (2001, 0)]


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


def test_money_lasts_until_it_or_every_job_has_ended():
    endless, hour_long = Terms(1, 3600, 0), Terms(2, 3600, 0, runtime_left_seconds=3600)
    assert lasts_seconds(1000, []) is None
    assert lasts_seconds(1000, [(endless, 50)]) == 1000
    assert lasts_seconds(7200, [(hour_long, 0)]) is None
    assert lasts_seconds(3000, [(endless, 0), (hour_long, 0)]) == 1000
    assert lasts_seconds(3000, [(endless, 0), (hour_long, 3500)]) == 2800
    assert lasts_seconds(0, [(Terms(8, 0, 30), 0)]) is None
