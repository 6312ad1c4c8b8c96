"""Rupiah as people read it."""

# Below 2**53, so every amount is exact in any JSON reader.
MAX_IDR = 10**15


def format_idr(amount_idr: int) -> str:
    """Return `Rp1.234.567`."""
    sign = "-" if amount_idr < 0 else ""
    return f"{sign}Rp{abs(amount_idr):,}".replace(",", ".")
