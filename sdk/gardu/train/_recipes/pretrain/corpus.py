"""The customer's text as one file of tokens, which `prepare` leaves in the job's home folder."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy
from numpy.typing import NDArray

from gardu.errors import InputError
from gardu.spec.recipes.pretrain import Pretrain
from gardu.train._recipes.places import path_of, shown
from gardu.train._recipes.prepared import prepared_path, remark
from gardu.train._recipes.pretrain.tokenizers import tokenizer_of
from gardu.train._recipes.rows import Row, bad_row, column_name, read_rows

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
            f"tokenizer: '{recipe.tokenizer}' has {tokenizer.size} tokens, but the model's vocab "
            f"is {recipe.shape.vocab}; write model: {{like: NAME, vocab: {tokenizer.size}}}"
        )
    dtype = "uint16" if tokenizer.size <= 2**16 else "uint32"
    digest, count = hashlib.sha256(), 0
    with prepared_path("tokens").open("wb") as file:
        for batch in _batches(files, recipe.text_field):
            tokens: list[int] = []
            for piece, own in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                tokens += own
                tokens += [tokenizer.end_token] * piece.ends_document
            packed = numpy.array(tokens, dtype).tobytes()
            file.write(packed)
            digest.update(packed)
            count += len(tokens)
    if count <= (seq_len := recipe.schedule.seq_len):
        problem = f"has {count} tokens, and one sequence needs seq_len + 1 = {seq_len + 1}"
        raise InputError(f"data: '{location}' {problem}")
    corpus = Corpus(digest.hexdigest(), dtype, tokenizer.end_token)
    corpus.tokenizer_dir.mkdir(exist_ok=True)
    tokenizer.save(corpus.tokenizer_dir)
    prepared_path("corpus.json").write_text(json.dumps(asdict(corpus)))
    return count


def _files(path: Path, location: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )
    if not (files := [file for file in visible if file.suffix.lower() in _SUFFIXES]):
        raise InputError(f"data: '{location}' holds no {', '.join(_SUFFIXES)} file")
    others = [file for file in visible if file.suffix.lower() not in _SUFFIXES]
    for file in filter(_looks_like_data, others):
        advice = f"unpack it or save it as one of {', '.join(_SUFFIXES)}, or move it out"
        raise InputError(f"data: '{shown(file)}' would be left out of the folder; {advice}")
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
        keys = ", ".join(row.fields)[:200] or "nothing"
        raise bad_row(file, row.line, f"has no '{field}', only {keys}; see text_field")
    if not isinstance(text := row.fields[key], str):
        raise bad_row(file, row.line, f"'{field}' must be text, not {json.dumps(text)[:40]}")
    return text
