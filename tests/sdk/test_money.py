import pytest
from hypothesis import given
from hypothesis import strategies as st

from gardu import InputError, format_idr, parse_idr
from gardu.money import MAX_IDR
from gardu.parsing import parse_seconds
from gardu.units import format_seconds


@pytest.mark.parametrize(
    "typed",
    [
        "Rp1.500.000",
        "Rp 1.500.000,00",
        "Rp1.500.000,-",
        "Rp. 1.500.000",
        "rp\xa01.500.000",
        "IDR 1,500,000.00",
        "1.500.000",
        "1 500 000",
        "1500000",
        "1500000.0",
        "1,5jt",
        "1.5 juta",
        "1.500rb",
        "1500k",
        "1.500.000 rupiah",
    ],
)
def test_every_spelling_of_one_and_a_half_million(typed):
    assert parse_idr(typed) == 1_500_000


@pytest.mark.parametrize(
    ("typed", "amount_idr"),
    [
        ("500.000", 500_000),
        ("500rb", 500_000),
        ("2 miliar", 2 * 10**9),
        ("2 juta", 2 * 10**6),
        ("0", 0),
    ],
)
def test_other_amounts(typed, amount_idr):
    assert parse_idr(typed) == amount_idr


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("2M", "miliar in Indonesian"),
        ("1,500", r"did you mean 1\.500"),
        ("1,500jt", "ambiguous"),
        ("1.500,50", "whole rupiah"),
        ("1.5", "whole rupiah"),
        ("1500.000", "grouped"),
        ("1.50.000", "grouped"),
        ("-5", "negative"),
        ("Rp-5.000", "negative"),
        ("$5", "not an amount"),
        ("", "not an amount"),
        ("9" * 17, "largest"),
    ],
)
def test_what_is_ambiguous_is_refused(typed, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_idr(typed)


def test_printing():
    assert [format_idr(n) for n in (0, 999, 1_234_567, -1000)] == [
        "Rp0",
        "Rp999",
        "Rp1.234.567",
        "-Rp1.000",
    ]


@given(st.integers(0, MAX_IDR))
def test_what_is_printed_reads_back(number):
    assert parse_idr(format_idr(number)) == number
    assert parse_seconds(format_seconds(number)) == number


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("15m", 900),
        ("2H", 7200),
        ("3d", 259_200),
        ("1h 30m", 5400),
        ("1,5 jam", 5400),
    ],
)
def test_durations(typed, seconds):
    assert parse_seconds(typed) == seconds


@pytest.mark.parametrize("typed", ["", "soon", "-5", "1:30", "2w", "0.5", "3.600", "5ms", "1h30"])
def test_bad_durations(typed):
    with pytest.raises(InputError):
        parse_seconds(typed)
