"""Sets of small numbers, as ints."""

from collections.abc import Iterable


def mask_of(numbers: Iterable[int]) -> int:
    mask = 0
    for number in numbers:
        mask |= 1 << number
    return mask


def numbers_in(mask: int, most: int = -1) -> list[int]:
    """Lowest first."""
    numbers: list[int] = []
    while mask and len(numbers) != most:
        lowest = mask & -mask
        numbers.append(lowest.bit_length() - 1)
        mask ^= lowest
    return numbers
