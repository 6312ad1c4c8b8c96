"""The arithmetic of tax, against published values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gardu_server.billing import tax
from gardu_server.billing.tax_rates import BUILT_IN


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
