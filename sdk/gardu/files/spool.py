"""A list that may be too long for memory."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Spool(Generic[_Item]):
    """Filled first, and then read in batches."""

    def __init__(self, batch_size: int = 1000) -> None:
        self._batch_size, self._full_batches = batch_size, 0
        self._batch: list[_Item] = []
        self._file = tempfile.SpooledTemporaryFile(2**20)  # noqa: SIM115

    def append(self, item: _Item) -> None:
        self._batch.append(item)
        if len(self._batch) == self._batch_size:
            pickle.dump(self._batch, self._file)
            self._batch, self._full_batches = [], self._full_batches + 1

    def batches(self) -> Iterator[list[_Item]]:
        self._file.seek(0)
        for _ in range(self._full_batches):
            yield pickle.load(self._file)
        if self._batch:
            yield self._batch

    def __iter__(self) -> Iterator[_Item]:
        return (item for batch in self.batches() for item in batch)

    def close(self) -> None:
        self._file.close()
