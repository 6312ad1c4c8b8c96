"""Checks and tokenises every row, then fetches and checks the model."""

import hashlib
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.train._recipes.batch_infer import embedding, generation, results
from gardu.train._recipes.prepared import GangPlan, counted, path_of, prepared_path, remark
from gardu.train._recipes.pretrained import Pretrained, data_path, folder_version
from gardu.train._recipes.room import require_room
from gardu.train._recipes.row_shapes import Columns
from gardu.train._recipes.rows import Row, bad_row, locating_problems, read_rows

_ROWS_AT_ONCE = 256
_BYTES_PER_NUMBER = 11  # As in "0.0123456, ". A sign adds one, and a last digit of 0 saves one.
_EMPTY_ANSWER_BYTES = 80  # How long an answer will be is not known.
# A row's result does not depend on these, so saved results stay good when they change.
_INCIDENTAL = {"data", "batch_size", "peak_tflops", "checkpoint_every_seconds"}


class InferencePlan(GangPlan):
    rows: int


class _Task(NamedTuple):
    row: Row
    fields: dict[str, Any]  # What the model is given, and what is known of the result already.
    answer_bytes: int


def tokenised_rows_path() -> Path:
    return prepared_path("rows.jsonl")


def check_and_fetch(recipe: BatchInfer) -> None:
    path = data_path(recipe)
    adapter = path_of(recipe.adapter, "adapter") if recipe.adapter else None
    pretrained = Pretrained(recipe, is_causal=recipe.task == "generate")
    versions = [pretrained.version(), adapter and folder_version(adapter)]
    digest = hashlib.sha256(f"{versions}{recipe.model_dump_json(exclude=_INCIDENTAL)}".encode())
    read = _prompts if recipe.task == "generate" else _passages
    rows = result_bytes = 0
    with tokenised_rows_path().open("wb") as file:
        for row, fields, answer_bytes in read(path, recipe, pretrained):
            record = {"line": row.line, "input": row.fields}
            line = json.dumps(record | fields).encode()
            file.write(line + b"\n")
            digest.update(line)
            rows += 1
            result_bytes += len(results.json_line(record)) + answer_bytes
    if not rows:
        raise InputError(Message("recipes.no_rows", file=path.name))
    results.require_continuable(digest.hexdigest())
    require_room(result_bytes, result_bytes, is_sharded=False)
    model = pretrained.checked_model()
    if adapter:
        generation.with_saved_adapter(model, adapter)
    remark(f"{path.name}: {counted(rows, 'row')}.")
    InferencePlan(model_folder=pretrained.folder, fingerprint=digest.hexdigest(), rows=rows).save()


def _prompts(path: Path, recipe: BatchInfer, pretrained: Pretrained) -> Iterator[_Task]:
    tokenizer = generation.tokenizer_of(pretrained.folder, recipe)
    is_chat = recipe.chat_template and bool(tokenizer.chat_template)
    columns = Columns(prompt=recipe.prompt_field, text=recipe.text_field)
    room = pretrained.context_tokens - recipe.max_new_tokens
    if room < 1:
        most = pretrained.context_tokens
        raise InputError(Message("recipes.answer_too_long", most=most, model=recipe.model))

    def prompt_of(row: Row) -> str:
        return generation.prompt_text(tokenizer, columns.question(row), recipe, is_chat)

    texts = _texts(path, prompt_of)
    for row, tokens in _encoded(tokenizer, texts, add_special_tokens=not is_chat):
        if len(tokens) > room:  # An answer to a part of a question would look like any other.
            problem = Message("recipes.prompt_too_long", tokens=len(tokens), room=room)
            raise bad_row(path, row.line, problem)
        yield _Task(row, {"tokens": tokens}, _EMPTY_ANSWER_BYTES)


def _passages(path: Path, recipe: BatchInfer, pretrained: Pretrained) -> Iterator[_Task]:
    columns = Columns(prompt=recipe.prompt_field, text=recipe.text_field)
    for _ in _texts(path, columns.passage):  # So that a bad row need not wait for the weights.
        pass
    embedder, unread = embedding.checked_embedder(pretrained, recipe), _texts(path, columns.passage)
    vector_bytes = embedder.dimensions * _BYTES_PER_NUMBER
    limit, cut, first_cut_line = embedder.max_tokens, 0, 0
    while batch := list(islice(unread, _ROWS_AT_ONCE)):
        # One token more shows which rows are too long.
        counts = embedder.count_tokens([text for _, text in batch], limit + 1)
        for (row, text), count in zip(batch, counts, strict=True):
            fields: dict[str, Any] = {"text": text}
            if count > limit:
                cut, first_cut_line = cut + 1, first_cut_line or row.line
                fields["truncated"] = True
            yield _Task(row, fields, vector_bytes)
    if cut:
        remark(
            f"Truncated {counted(cut, 'row')} to {limit} tokens, first on line {first_cut_line}."
        )


def _texts(path: Path, text_of: Callable[[Row], str]) -> Iterator[tuple[Row, str]]:
    for row in read_rows(path):
        with locating_problems(path, row):
            text = text_of(row)
        yield row, text


def _encoded(
    tokenizer: Any, texts: Iterator[tuple[Row, str]], **options: Any
) -> Iterator[tuple[Row, list[int]]]:
    while batch := list(islice(texts, _ROWS_AT_ONCE)):
        made = tokenizer([text for _, text in batch], verbose=False, **options)
        yield from zip((row for row, _ in batch), made["input_ids"], strict=True)
