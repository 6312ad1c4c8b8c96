"""Checks and tokenises every row, then fetches and checks the model."""

import hashlib
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes import lineage, room
from gardu.train._recipes.finetune import tokenizing
from gardu.train._recipes.finetune.adapters import with_adapter
from gardu.train._recipes.finetune.examples import Tokens, learnt_count, write_examples
from gardu.train._recipes.prepared import GangPlan, counted, path_of, prepared_path, remark
from gardu.train._recipes.pretrained import Pretrained, data_path
from gardu.train._recipes.row_shapes import Columns
from gardu.train._recipes.rows import bad_row, locating_problems, read_rows
from gardu.train._recipes.token_cache import Facts, Inputs, tokenise_once

_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS = 0.05, 500
_USUAL_SEQ_LEN = 2048
_ROWS_AT_ONCE = 256
# All that `_Reader` reads of the recipe. One that is missing here would get stale tokens.
_OPTIONS_OF_TOKENS = {
    *("name", "max_seq_len", "skip_long_rows", "chat_template"),
    *("prompt_field", "completion_field", "text_field"),
}


class FinetunePlan(GangPlan):
    data_rows: int
    rows_to_hold_out: int
    steps: int
    uses_chat_template: bool
    fixed: dict[str, object]  # What a job that goes on from this one must keep.


def check_and_fetch(recipe: Finetune) -> None:
    data = data_path(recipe)
    eval_data = path_of(recipe.eval_data, "eval_data") if recipe.eval_data else None
    pretrained = Pretrained(recipe, is_causal=True)
    tokens = _Reader(recipe, pretrained).tokenise(data, eval_data)
    data_rows, own_rows = tokens["data_rows"], tokens["eval_rows"]
    rows_to_hold_out = 0 if eval_data else _rows_to_hold_out(recipe, data_rows)
    training_rows = data_rows - rows_to_hold_out
    steps = recipe.steps or math.ceil((recipe.epochs or 1) * training_rows / recipe.global_batch)
    fixed = _fixed(recipe, pretrained)
    lineage.require_continuable(recipe.name, fixed, steps, tokens["fingerprint"])
    _require_room(with_adapter(pretrained.checked_model(), recipe), recipe)
    remark(
        f"Training on {counted(training_rows, 'row')} for {counted(steps, 'step')}, "
        f"with {own_rows + rows_to_hold_out} held out."
    )
    FinetunePlan(
        model_folder=pretrained.folder,
        fingerprint=tokens["fingerprint"],
        data_rows=data_rows,
        rows_to_hold_out=rows_to_hold_out,
        steps=steps,
        uses_chat_template=tokens["uses_chat_template"],
        fixed=fixed,
    ).save()


def _fixed(recipe: Finetune, pretrained: Pretrained) -> dict[str, object]:
    config = pretrained.config.get_text_config()
    sizes = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
    adapter = {"lora_rank": recipe.lora_rank, "lora_targets": sorted(recipe.lora_targets)}
    method = (
        {"method": "full"} if recipe.method == "full" else {"method": "lora or qlora"} | adapter
    )
    return {f"a model of {name}": getattr(config, name, None) for name in sizes} | method


def _rows_to_hold_out(recipe: Finetune, data_rows: int) -> int:
    if recipe.eval_rows is None:
        return min(math.ceil(data_rows * _HELD_OUT_SHARE), _MOST_HELD_OUT_ROWS, data_rows - 1)
    if recipe.eval_rows >= data_rows:
        raise InputError(Message("recipes.eval_rows_too_many", data_rows=data_rows))
    return recipe.eval_rows


def _require_room(model: Any, recipe: Finetune) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    tokenizer_bytes = sum(path.stat().st_size for path in prepared_path("tokenizer").iterdir())
    result_bytes = sum(weight.nbytes for weight in trained) + tokenizer_bytes
    if recipe.merge:
        result_bytes += sum(weight.nbytes for weight in frozen) + tokenizer_bytes
    weights = sum(weight.numel() for weight in trained)
    room.require_room(result_bytes, weights * room.CHECKPOINT_BYTES_PER_WEIGHT)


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


class _Reader:
    """Turns a file's rows into examples that fit `max_seq_len`, and loses none of them unasked."""

    def __init__(self, recipe: Finetune, pretrained: Pretrained) -> None:
        self._recipe, self._context = recipe, pretrained.context_tokens
        self._seq_len = recipe.max_seq_len or min(_USUAL_SEQ_LEN, self._context)
        if self._seq_len > self._context:
            problem = Message("recipes.context_too_short", model=recipe.model, most=self._context)
            raise InputError(problem)
        self._limit = f"max_seq_len ({self._seq_len} tokens)"
        self._columns = Columns(recipe.prompt_field, recipe.completion_field, recipe.text_field)
        self._tokenizer = pretrained.tokenizer
        tokenizing.give_chat_template(self._tokenizer)
        self._version = pretrained.version()
        self._digest = hashlib.sha256(self._version.encode())
        self._uses_chat_template = False

    def tokenise(self, data: Path, eval_data: Path | None) -> Facts:
        """Leaves the examples and the tokenizer among the prepared files."""

        def write() -> Facts:
            return {
                "data_rows": write_examples(self._read(data)),
                "eval_rows": write_examples(self._read(eval_data)) if eval_data else 0,
                "fingerprint": self._digest.hexdigest(),
                "uses_chat_template": self._uses_chat_template,
            }

        self._tokenizer.save_pretrained(tokenizer_dir := prepared_path("tokenizer"))
        files = [data, eval_data] if eval_data else [data]
        if not all(map(Path.is_file, files)):
            return write()  # Which says what is wrong.
        recipe = self._recipe.model_dump(mode="json", include=_OPTIONS_OF_TOKENS)
        inputs = Inputs(files, tokenizer_dir, [recipe, self._version, self._seq_len])
        return tokenise_once(inputs, ["tokens", "ends"], write)

    def _read(self, path: Path) -> Iterator[Tokens]:
        kept = tokens = 0
        for row in filter(learnt_count, self._fitted(path)):
            kept, tokens = kept + 1, tokens + len(row)
            self._digest.update(row.tobytes())
            yield row
        if not kept:
            if self._recipe.skip_long_rows:
                problem = Message("recipes.all_too_long", file=path.name, most=self._seq_len)
                raise InputError(problem)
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
                self._uses_chat_template |= marked.is_chat
                yield _Example(row.line, isinstance(example, str), marked)
        several.report("Split", "by answer, since the chat template leaves out earlier reasoning")
