"""Turns an example into tokens, and marks those that the loss is taken on."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from gardu.messages import Message
from gardu.train._recipes import chat_templates
from gardu.train._recipes.conversations import Conversation
from gardu.train._recipes.rendering import rendered, unformatted, views
from gardu.train._recipes.rows import RowProblem

_SIGN = "\ue000"


class Marked(NamedTuple):
    text: str
    learnt: list[tuple[int, int]]  # Ranges of characters.
    is_chat: bool


def give_chat_template(tokenizer: Any) -> None:
    tokenizer.chat_template = tokenizer.chat_template or chat_templates.PLAIN


def mark(tokenizer: Any, example: str | Conversation, *, as_chat: bool) -> list[Marked]:
    """More than one where the template shows an answer whole only while it is the last."""
    if isinstance(example, str):
        return [Marked(example, [(0, len(example))], False)]
    answers = example.answers()
    if not as_chat:
        ends = [len(unformatted(example.first(i + 1))) - 1 for i in answers]
        starts = [len(unformatted(example.first(i))) for i in answers]
        text = unformatted(example)[: ends[-1]]
        return [Marked(text, list(zip(starts, ends, strict=True)), False)]
    marked = []
    for conversation, shown in views(tokenizer, example):
        text = rendered(tokenizer, conversation)
        learnt = [_answer_range(tokenizer, conversation, i, text) for i in shown if i in answers]
        if learnt:
            marked.append(Marked(text, learnt, True))
    return marked


def _answer_range(tokenizer: Any, whole: Conversation, index: int, text: str) -> tuple[int, int]:
    """Where one answer lies in the whole conversation's text, with the token that ends it."""
    before = rendered(tokenizer, whole.first(index), is_open=True)
    through = rendered(tokenizer, whole.first(index + 1))
    if text.startswith(through) and through.startswith(before):
        return len(before), len(through.rstrip())
    # Some templates write a turn otherwise once more follow, such as without its reasoning.
    # The answer is then what changes in the text when a sign takes its place.
    signed = list(whole.turns)
    signed[index] = {"role": "assistant", "content": _SIGN}
    other = rendered(tokenizer, replace(whole, turns=signed))
    start = _shared_length(text, other)
    rest = text[len(text) - _shared_length(text[start:][::-1], other[start:][::-1]) :]
    if start + len(rest) == len(text):
        raise RowProblem(Message("recipes.template_drops_answer"))
    ending = max(
        filter(rest.lstrip().startswith, tokenizer.get_added_vocab()), key=len, default=" "
    )
    return start, len(text) - len(rest.lstrip()) + len(ending)


def _shared_length(one: str, other: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def encode(tokenizer: Any, batch: list[Marked]) -> list[NDArray[numpy.int32]]:
    """A token that is not learnt is stored as its complement, so it is negative."""
    if tokenizer.is_fast:
        texts = [marked.text for marked in batch]
        made = tokenizer(
            texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        bodies = list(map(_by_offsets, batch, made["input_ids"], made["offset_mapping"]))
    else:
        bodies = [_by_pieces(tokenizer, marked) for marked in batch]
    start = [~id for id in tokenizer("a")["input_ids"][:1] if id == tokenizer.bos_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return [
        numpy.array(body if marked.is_chat else [*start, *body, *end], numpy.int32)
        for marked, body in zip(batch, bodies, strict=True)
    ]


def _by_offsets(marked: Marked, ids: list[int], offsets: list[tuple[int, int]]) -> list[int]:
    ends = numpy.array([end for _, end in offsets])
    starts = numpy.array([start for start, _ in offsets])
    is_learnt = numpy.zeros(len(ids), bool)
    for first, last in marked.learnt:
        is_learnt |= (ends > first) & (starts < last)
    tokens = numpy.array(ids, numpy.int32)
    return list(numpy.where(is_learnt, tokens, ~tokens).tolist())


def _by_pieces(tokenizer: Any, marked: Marked) -> list[int]:
    """For the few tokenizers that cannot say where their tokens came from."""
    cuts = [0, *(cut for pair in marked.learnt for cut in pair), len(marked.text)]
    return [
        id if index % 2 else ~id
        for index, (start, end) in enumerate(pairwise(cuts))
        for id in tokenizer.encode(marked.text[start:end], add_special_tokens=False)
    ]
