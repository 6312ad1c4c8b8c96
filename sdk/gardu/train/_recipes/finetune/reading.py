"""Turns a file's rows into examples that fit `max_seq_len`, and loses none of them unasked."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.finetune import tokenizing
from gardu.train._recipes.finetune.examples import Tokens, learnt_count
from gardu.train._recipes.prepared import counted, remark
from gardu.train._recipes.pretrained import Pretrained
from gardu.train._recipes.row_shapes import Columns
from gardu.train._recipes.rows import bad_row, locating_problems, read_rows

_USUAL_SEQ_LEN = 2048
_ROWS_AT_ONCE = 256


class _Example(NamedTuple):
    line: int
    is_text: bool
    marked: tokenizing.Marked


class _Tally:
    """Rows that were treated in the same way, for one line in the log."""

    def __init__(self) -> None:
        self.count = self.first_line = self.most_tokens = 0

    def add(self, line: int, tokens: int) -> None:
        self.count += 1
        self.first_line = self.first_line or line
        self.most_tokens = max(self.most_tokens, tokens)

    def report(self, verb: str, how: str) -> None:
        if self.count:
            remark(f"{verb} {counted(self.count, 'row')} {how}, first on line {self.first_line}.")


class Reader:
    def __init__(self, recipe: Finetune, pretrained: Pretrained) -> None:
        self._recipe, self._context = recipe, pretrained.context_tokens
        self._seq_len = recipe.max_seq_len or min(_USUAL_SEQ_LEN, self._context)
        if self._seq_len > self._context:
            raise InputError(
                Message("recipes.context_too_short", model=recipe.model, most=self._context)
            )
        self._limit = f"max_seq_len ({self._seq_len} tokens)"
        self._columns = Columns(recipe.prompt_field, recipe.completion_field, recipe.text_field)
        self._tokenizer = pretrained.tokenizer
        tokenizing.give_chat_template(self._tokenizer)
        self.digest = hashlib.sha256(pretrained.version().encode())
        self.uses_chat_template = False

    def read(self, path: Path) -> Iterator[Tokens]:
        kept = tokens = 0
        for row in filter(learnt_count, self._fitted(path)):
            kept, tokens = kept + 1, tokens + len(row)
            self.digest.update(row.tobytes())
            yield row
        if not kept:
            if self._recipe.skip_long_rows:
                raise InputError(
                    Message("recipes.all_too_long", file=path.name, most=self._seq_len)
                )
            raise InputError(Message("recipes.no_rows", file=path.name))
        remark(f"{path.name}: {counted(kept, 'row')}, {tokens} tokens.")

    def _fitted(self, path: Path) -> Iterator[Tokens]:
        size, may_cut = self._seq_len, self._recipe.max_seq_len is not None
        skipped, cut, split, refused = _Tally(), _Tally(), _Tally(), _Tally()
        for example, whole in self._encoded(path):
            if len(whole) <= size:
                yield whole
            elif self._recipe.skip_long_rows:
                skipped.add(example.line, len(whole))
            elif may_cut and learnt_count(whole[:size]):
                cut.add(example.line, len(whole))
                yield whole[:size]
            elif example.is_text:
                split.add(example.line, len(whole))
                # They overlap by one token, since nothing predicts a piece's first.
                yield from (whole[at : at + size] for at in range(0, len(whole) - 1, size - 1))
            else:
                refused.add(example.line, len(whole))
        if refused.count:
            raise bad_row(path, refused.first_line, self._too_long(refused))
        skipped.report("Left out", f"longer than {self._limit}")
        cut.report("Truncated", f"to {self._limit}")
        split.report("Split", f"into pieces of {self._limit}")

    def _too_long(self, rows: _Tally) -> Message:
        case = "no_answer" if self._recipe.max_seq_len else "row"
        problem = Message(f"recipes.long_{case}", most=self._seq_len)
        if rows.count > 1:
            problem = Message("recipes.like_later_rows", problem=problem, count=rows.count - 1)
        if rows.most_tokens > self._context:
            return Message("recipes.shorten_rows", problem=problem, most=self._context)
        return Message("recipes.raise_seq_len", problem=problem, tokens=rows.most_tokens)

    def _encoded(self, path: Path) -> Iterator[tuple[_Example, Tokens]]:
        examples = self._examples(path)
        while batch := list(islice(examples, _ROWS_AT_ONCE)):
            rows = tokenizing.encode(self._tokenizer, [example.marked for example in batch])
            yield from zip(batch, rows, strict=True)

    def _examples(self, path: Path) -> Iterator[_Example]:
        several = _Tally()
        for row in read_rows(path):
            with locating_problems(path, row):
                example = self._columns.example(row)
                made = tokenizing.mark(self._tokenizer, example, as_chat=self._recipe.chat_template)
            if len(made) > 1:
                several.add(row.line, 0)
            for marked in made:
                self.uses_chat_template |= marked.is_chat
                yield _Example(row.line, isinstance(example, str), marked)
        several.report("Split", "by answer, since the chat template leaves out earlier reasoning")
