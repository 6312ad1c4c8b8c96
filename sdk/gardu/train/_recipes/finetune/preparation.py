"""Checks and tokenises every row, then fetches and checks the model."""

import hashlib
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from gardu.errors import InputError
from gardu.recipes.finetune import Finetune
from gardu.train._recipes import lineage
from gardu.train._recipes.finetune import tokenizing
from gardu.train._recipes.finetune.adapters import with_adapter
from gardu.train._recipes.finetune.examples import Tokens, learnt_count, write_examples
from gardu.train._recipes.places import path_of
from gardu.train._recipes.prepared import Plan, counted, remark
from gardu.train._recipes.pretrained import Pretrained, data_path
from gardu.train._recipes.row_shapes import Columns, blaming
from gardu.train._recipes.rows import read_rows

_USUAL_SEQ_LEN = 2048
_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS = 0.05, 500
_ROWS_AT_ONCE = 256


class FinetunePlan(Plan):
    data_rows: int
    rows_to_hold_out: int
    steps: int
    uses_chat_template: bool
    fixed: dict[str, object]  # What a job that goes on from this one must keep.


def check_and_fetch(recipe: Finetune) -> None:
    data = data_path(recipe)
    eval_data = path_of(recipe.eval_data, "eval_data") if recipe.eval_data else None
    pretrained = Pretrained(recipe, is_causal=True)
    reader = _Reader(recipe, pretrained)
    data_rows = write_examples(reader.read(data))
    own_rows = write_examples(reader.read(eval_data)) if eval_data else 0
    rows_to_hold_out = 0 if eval_data else _rows_to_hold_out(recipe, data_rows)
    training_rows = data_rows - rows_to_hold_out
    steps = recipe.steps or math.ceil((recipe.epochs or 1) * training_rows / recipe.global_batch)
    fixed = _fixed(recipe, pretrained)
    lineage.require_continuable(recipe.name, fixed, steps, reader.digest.hexdigest())
    with_adapter(pretrained.checked_model(), recipe)
    remark(
        f"Training on {counted(training_rows, 'row')} for {counted(steps, 'step')}, "
        f"with {own_rows + rows_to_hold_out} held out."
    )
    FinetunePlan(
        model_folder=pretrained.folder,
        fingerprint=reader.digest.hexdigest(),
        data_rows=data_rows,
        rows_to_hold_out=rows_to_hold_out,
        steps=steps,
        uses_chat_template=reader.uses_chat_template,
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
        raise InputError(f"eval_rows: must leave some of the {data_rows} rows to train on")
    return recipe.eval_rows


class _Reader:
    def __init__(self, recipe: Finetune, pretrained: Pretrained) -> None:
        context = pretrained.context_tokens
        self._seq_len = recipe.max_seq_len or min(_USUAL_SEQ_LEN, context)
        if self._seq_len > context:
            raise InputError(f"max_seq_len: '{recipe.model}' reads at most {context} tokens")
        self._columns = Columns(recipe.prompt_field, recipe.completion_field, recipe.text_field)
        self._tokenizer, self._as_chat = pretrained.tokenizer, recipe.chat_template
        tokenizing.give_chat_template(self._tokenizer)
        self.digest = hashlib.sha256(pretrained.version().encode())
        self.uses_chat_template = False

    def read(self, path: Path) -> Iterator[Tokens]:
        kept = tokens = cut = left_out = first_cut_line = 0
        for line, whole in self._encoded(path):
            row = whole[: self._seq_len]
            if len(row) < len(whole):
                cut, first_cut_line = cut + 1, first_cut_line or line
            if learnt_count(row):
                kept, tokens = kept + 1, tokens + len(row)
                self.digest.update(row.tobytes())
                yield row
            else:
                left_out += 1
        limit = f"max_seq_len ({self._seq_len} tokens)"
        if not kept:
            problem = f"no answer starts within {limit}; raise it" if cut else "has no rows"
            raise InputError(f"{path.name}: {problem}")
        remark(f"{path.name}: {counted(kept, 'row')}, {tokens} tokens.")
        if cut:
            remark(f"Truncated {counted(cut, 'row')} to {limit}, first on line {first_cut_line}.")
        if left_out:
            remark(f"Left out {counted(left_out, 'row')} with no answer within {limit}.")

    def _encoded(self, path: Path) -> Iterator[tuple[int, Tokens]]:
        marked = self._marked(path)
        while batch := list(islice(marked, _ROWS_AT_ONCE)):
            rows = tokenizing.encode(self._tokenizer, [text for _, text in batch])
            yield from zip((line for line, _ in batch), rows, strict=True)

    def _marked(self, path: Path) -> Iterator[tuple[int, tokenizing.Marked]]:
        for row in read_rows(path):
            with blaming(path, row):
                example = self._columns.example(row)
                marked = tokenizing.mark(self._tokenizer, example, as_chat=self._as_chat)
            self.uses_chat_template |= marked.is_chat
            yield row.line, marked
