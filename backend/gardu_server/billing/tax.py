"""The arithmetic of PPN, PPh 23 and meterai. Pure functions on whole rupiah."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Self

from gardu.models import BuyerType, TaxRules

_COLLECTOR_CODES = {"government": "02", "collector": "03"}


def share_idr(amount_idr: int, numerator: int, denominator: int) -> int:
    """Rounded half up, as PER-11/PJ/2025 has it."""
    return (2 * amount_idr * numerator + denominator) // (2 * denominator)


@dataclass(frozen=True)
class Levy:
    """A price with the rates that it was sold at. A seller who is no PKP has no `tax_code`."""

    price_idr: int
    tax_code: str | None
    ppn_percent: int
    dpp_numerator: int
    dpp_denominator: int

    @property
    def dpp_idr(self) -> int:
        dpp_idr = share_idr(self.price_idr, self.dpp_numerator, self.dpp_denominator)
        return dpp_idr if self.tax_code else 0

    @property
    def ppn_idr(self) -> int:
        return share_idr(self.dpp_idr, self.ppn_percent, 100)

    @property
    def total_idr(self) -> int:
        return self.price_idr + self.ppn_idr

    @property
    def collected_idr(self) -> int:
        """The PPN that the buyer pays to the state itself."""
        return self.ppn_idr if self.tax_code in _COLLECTOR_CODES.values() else 0

    @property
    def payable_idr(self) -> int:
        return self.total_idr - self.collected_idr

    def on(self, price_idr: int) -> Self:
        return replace(self, price_idr=price_idr)

    def price_within_idr(self, total_idr: int) -> int:
        """The highest price, up to this one, whose total is no more than that."""
        prices_idr = range(1, self.price_idr + 1)
        return bisect_right(prices_idr, total_idr, key=lambda idr: self.on(idr).total_idr)


def levy(price_idr: int, rules: TaxRules, buyer_type: BuyerType, *, is_pkp: bool) -> Levy:
    usual_code = "01" if rules.dpp_numerator == rules.dpp_denominator else "04"
    code = _COLLECTOR_CODES.get(buyer_type, usual_code) if is_pkp else None
    return Levy(price_idr, code, rules.ppn_percent, rules.dpp_numerator, rules.dpp_denominator)


def splits(due: Levy, rules: TaxRules) -> dict[int, tuple[int, int]]:
    """What may arrive for an invoice, each with the PPh 23 withheld and the PPN collected."""
    rounded_idr = share_idr(due.price_idr, rules.pph23_percent, 100)
    # Buyers round the withholding down as well as half up. Of equal sums, the last here wins.
    return {
        due.total_idr - withheld_idr - collected_idr: (withheld_idr, collected_idr)
        for collected_idr in (0, due.collected_idr)
        for withheld_idr in (due.price_idr * rules.pph23_percent // 100, rounded_idr, 0)
    }


def meterai_idr(total_idr: int, rules: TaxRules) -> int:
    return rules.meterai_idr if total_idr > rules.meterai_above_idr else 0
