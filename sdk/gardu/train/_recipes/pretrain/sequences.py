"""The stream of training sequences. Each follows from its number, so a position is one number."""

import numpy
from numpy.typing import NDArray

from gardu.train._recipes.pretrain.corpus import Corpus

_ALPHABET = 256
_NOISE = 0.1


class Synthetic:
    """Each token decides the next, by a rule that the seed picks, except for one in ten."""

    def __init__(self, vocab: int, seq_len: int, seed: int) -> None:
        self.identity = f"synthetic {seq_len} {seed}"
        self._rule = numpy.random.default_rng(seed).permutation(min(vocab, _ALPHABET)).tolist()
        self._seq_len, self._seed = seq_len, seed

    def sequence(self, number: int) -> NDArray[numpy.int64]:
        generator = numpy.random.default_rng([self._seed, number, 1])
        tokens = generator.integers(len(self._rule), size=self._seq_len + 1).tolist()
        for place in numpy.flatnonzero(generator.random(self._seq_len) >= _NOISE).tolist():
            tokens[place + 1] = self._rule[tokens[place]]
        return numpy.array(tokens, numpy.int64)


class Shuffled:
    """The corpus cut into sequences, in a new order in each epoch."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int) -> None:
        self.identity = f"{corpus.sha256} {seq_len} {seed}"
        self._tokens = corpus.tokens()
        self._count = (len(self._tokens) - 1) // seq_len
        self._seq_len, self._seed = seq_len, seed
        self._epoch, self._order = -1, numpy.arange(0)

    def sequence(self, number: int) -> NDArray[numpy.int64]:
        epoch, place = divmod(number, self._count)
        if epoch != self._epoch:
            self._order = numpy.random.default_rng([self._seed, epoch]).permutation(self._count)
            self._epoch = epoch
        start = int(self._order[place]) * self._seq_len
        return numpy.array(self._tokens[start : start + self._seq_len + 1], numpy.int64)
