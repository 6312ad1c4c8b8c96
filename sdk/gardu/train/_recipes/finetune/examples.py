"""Tokenised rows on the node's disk, and the order in which steps take them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from gardu.train._recipes.prepared import prepared_path

IGNORED = -100
Tokens = NDArray[numpy.int32]  # One row. A token that is not learnt is stored as its complement.


def learnt_count(row: Tokens) -> int:
    return int((row[1:] >= 0).sum())  # Nothing predicts the first.


def write_examples(rows: Iterable[Tokens]) -> int:
    """Adds them to those that are there, and returns how many they were."""
    count = 0
    with prepared_path("tokens").open("ab") as tokens, prepared_path("ends").open("ab") as ends:
        for row in rows:
            tokens.write(row.tobytes())
            ends.write(numpy.int64(tokens.tell() // row.itemsize).tobytes())
            count += 1
    return count


class Examples:
    """The rows of `data`, and after them those of `eval_data`."""

    def __init__(self, data_rows: int, rows_to_hold_out: int, seed: int) -> None:
        self._tokens = numpy.memmap(prepared_path("tokens"), numpy.int32, "r")
        self._ends = numpy.memmap(prepared_path("ends"), numpy.int64, "r")
        shuffled = numpy.random.default_rng(seed).permutation(data_rows)
        self._held_out = [*shuffled[:rows_to_hold_out], *range(data_rows, len(self._ends))]
        self._training = shuffled[rows_to_hold_out:]
        self._seed, self._epoch, self._order = seed, 0, self._training

    def held_out(self) -> list[Tokens]:
        return [self._row(index) for index in self._held_out]

    def batch(self, position: int, size: int) -> list[Tokens]:
        """From an endless stream of epochs, each in an order of its own."""
        return [self._row(self._index_at(at)) for at in range(position, position + size)]

    def _index_at(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._training))
        if epoch != self._epoch:
            generator = numpy.random.default_rng([self._seed, epoch])
            self._epoch = epoch
            self._order = generator.permutation(self._training) if epoch else self._training
        return int(self._order[offset])

    def _row(self, index: int) -> Tokens:
        return self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]]


class MicroBatch(NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor


def padded(rows: list[Tokens], device: torch.device) -> MicroBatch:
    """With no rows it has nothing to learn, and only keeps its rank in step with the others."""
    stored = numpy.full((max(len(rows), 1), max(map(len, rows), default=2)), ~0, numpy.int64)
    for target, row in zip(stored, rows, strict=False):
        target[: len(row)] = row
    tokens = torch.from_numpy(stored).to(device)
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    return MicroBatch(inputs.where(inputs >= 0, ~inputs), labels.where(labels >= 0, IGNORED))
