"""The training data: the file of tokens that `prepare` writes, and its numbered sequences."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy
from numpy.typing import NDArray

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.pretrain import BYTES, Pretrain
from gardu.train._recipes.prepared import path_of, prepared_path, remark, shown
from gardu.train._recipes.pretrain.tokenizers import Tokenizer, tokenizer_of
from gardu.train._recipes.rows import Row, bad_row, column_name, read_rows
from gardu.train._recipes.token_cache import Facts, Inputs, tokenise_once

_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".parquet", ".csv", ".tsv")
# In a folder these are a part of the data too, unlike a README or a licence.
_UNREAD_DATA_SUFFIXES = (".json", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip", ".tar")
_LARGEST_NOTE_BYTES = 2**20
_PIECE_CHARACTERS = 2**16
_BATCH_CHARACTERS = 2**21


@dataclass(frozen=True)
class Corpus:
    sha256: str
    dtype: str
    end_token: int

    @classmethod
    def prepared(cls) -> Self:
        return cls(**json.loads(prepared_path("corpus.json").read_text()))

    @property
    def tokenizer_dir(self) -> Path:
        return prepared_path("tokenizer")

    def tokens(self) -> NDArray[Any]:
        return numpy.memmap(prepared_path("tokens"), self.dtype, "r")


class _Piece(NamedTuple):
    text: str
    ends_document: bool


def tokenise(recipe: Pretrain, location: str) -> int:
    """Returns the count of tokens. Only a batch of text is in memory at a time."""
    files = _files(path_of(location, "data"), location)
    tokenizer = tokenizer_of(recipe)
    if tokenizer.size > recipe.shape.vocab:
        raise InputError(
            Message(
                "recipes.vocab_below_tokenizer",
                tokenizer=recipe.tokenizer,
                size=tokenizer.size,
                vocab=recipe.shape.vocab,
            )
        )
    dtype = "uint16" if tokenizer.size <= 2**16 else "uint32"
    tokenizer_dir = prepared_path("tokenizer")
    tokenizer_dir.mkdir(exist_ok=True)
    tokenizer.save(tokenizer_dir)
    options = recipe.name, recipe.tokenizer == BYTES, recipe.text_field
    write = partial(_write_tokens, files, recipe.text_field, tokenizer, dtype)
    facts = tokenise_once(Inputs(files, tokenizer_dir, options), ["tokens"], write)
    count: int = facts["count"]
    needed = recipe.schedule.seq_len + 1
    if count < needed:
        raise InputError(Message("recipes.few_tokens", data=location, tokens=count, needed=needed))
    corpus = Corpus(facts["sha256"], dtype, tokenizer.end_token)
    prepared_path("corpus.json").write_text(json.dumps(asdict(corpus)))
    return count


def _write_tokens(files: list[Path], field: str, tokenizer: Tokenizer, dtype: str) -> Facts:
    digest, count = hashlib.sha256(), 0
    with prepared_path("tokens").open("wb") as file:
        for batch in _batches(files, field):
            tokens: list[int] = []
            for piece, own in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                tokens += own
                tokens += [tokenizer.end_token] * piece.ends_document
            packed = numpy.array(tokens, dtype).tobytes()
            file.write(packed)
            digest.update(packed)
            count += len(tokens)
    return {"sha256": digest.hexdigest(), "count": count}


def _files(path: Path, location: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )
    if not (files := [file for file in visible if file.suffix.lower() in _SUFFIXES]):
        problem = Message("recipes.no_data_files", location=location, suffixes=list(_SUFFIXES))
        raise InputError(problem)
    others = [file for file in visible if file.suffix.lower() not in _SUFFIXES]
    for file in filter(_looks_like_data, others):
        raise InputError(Message("recipes.unread_file", file=shown(file), suffixes=_SUFFIXES))
    if others:
        remark(f"Files of other kinds are left out: {len(others)}, such as {others[0].name}.")
    return files


def _looks_like_data(file: Path) -> bool:
    is_description = file.name in ("dataset_info.json", "dataset_infos.json")
    is_data = file.suffix.lower() in _UNREAD_DATA_SUFFIXES
    return not is_description and (is_data or file.stat().st_size > _LARGEST_NOTE_BYTES)


def _batches(files: list[Path], field: str) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    characters = 0
    for file in files:
        for piece in _of_text(file) if file.suffix.lower() == ".txt" else _of_rows(file, field):
            batch.append(piece)
            characters += len(piece.text)
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch


def _of_text(file: Path) -> Iterator[_Piece]:
    """The whole file is one document."""
    lines: list[str] = []
    characters = last_line = 0
    for row in read_rows(file):
        if characters >= _PIECE_CHARACTERS:
            yield _Piece("".join(lines), ends_document=False)
            lines, characters = [], 0
        blank_lines = row.line - last_line - 1 if last_line else 0  # They part the paragraphs.
        lines.append("\n" * blank_lines + row.fields["text"] + "\n")
        last_line = row.line
        characters += len(lines[-1])
    if lines:
        yield _Piece("".join(lines), ends_document=True)


def _of_rows(file: Path, field: str) -> Iterator[_Piece]:
    for row in read_rows(file):
        if text := _text(file, row, field).strip():
            yield _Piece(text, ends_document=True)


def _text(file: Path, row: Row, field: str) -> str:
    key = field if field in row.fields else column_name(field)
    if key not in row.fields:
        keys = ", ".join(row.fields)[:200] or Message("recipes.nothing")
        raise bad_row(file, row.line, Message("recipes.no_text_field", field=field, keys=keys))
    if not isinstance(text := row.fields[key], str):
        problem = Message("recipes.field_not_text", field=field, text=json.dumps(text)[:40])
        raise bad_row(file, row.line, problem)
    return text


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
