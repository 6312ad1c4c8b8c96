"""The model that a request names."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from gardu.errors import FieldError
from gardu.messages import Message, message_of
from gardu.planner import configs, quantities
from gardu.spec.fields import first_problem
from gardu.spec.recipes.shapes import KNOWN, Shape, find_known, known_name

FetchConfig = Callable[[str], Mapping[str, Any]]
_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(/tree/main)?/?"
)
_OWNERS = {"llama": "meta-llama", "qwen": "Qwen", "mistral": "mistralai", "mixtral": "mistralai"}
_HUB_ENDINGS = {"llama-2-7b": "-hf", "mistral-7b": "-v0.3"}
_HUB_ENDINGS |= {"mixtral-8x7b": "-v0.1", "mixtral-8x22b": "-v0.1"}
_OTHER_KEYS = {"active_experts": "experts_per_token", "expert_ffn": "ffn"}
_ABOUT_IT = ("name", "params", "parameters", "source")
_SMALLEST_PARAMETERS, _LARGEST_PARAMETERS = 10**7, 5 * 10**13


class Subject(NamedTuple):
    name: str | Message  # A message stands in where the model has no name.
    shape: Shape
    source: str | None = None  # Where a recipe finds its weights.
    notes: tuple[Message, ...] = ()


def unknown_hub_id(given: object) -> str | None:
    """The id whose config.json it would take to know this model."""
    match = _HUB_ID.fullmatch(given.strip()) if isinstance(given, str) else None
    is_id = match and match[1].isascii() and not match[1].lower().endswith(".json")
    return match[1] if match and is_id and not find_known(match[1]) else None


def resolve(given: str | Mapping[str, Any], fetch_config: FetchConfig | None = None) -> Subject:
    try:
        if (hub_id := unknown_hub_id(given)) and fetch_config:
            given = {**fetch_config(hub_id), "name": hub_id}
        return _named(given.strip()) if isinstance(given, str) else _described(given)
    except ValidationError as error:
        raise first_problem(error).within("model") from None
    except FieldError as error:
        raise error.within("model") from None
    except ValueError as error:
        raise FieldError("model", message_of(error)) from None


def _named(text: str) -> Subject:
    if quantities.is_count(text):
        shape = _usual_shape(quantities.parse_count(text))
        note = Message(
            "planner.size_alone", layers=shape.layers, hidden=shape.hidden, vocab=shape.vocab
        )
        return Subject(Message("planner.llama_style_model"), shape, None, (note,))
    if text.lower().endswith(".json"):
        raise FieldError("", Message("planner.no_such_file"))
    hub = _HUB_ID.fullmatch(text)
    name = known_name(hub[1] if hub else text)
    return Subject(name, KNOWN[name], hub[1] if hub else _hub_id_of(name, text))


def _hub_id_of(name: str, typed: str) -> str:
    if name.startswith("debug"):
        return "debug"
    owner = next(owner for family, owner in _OWNERS.items() if name.startswith(family))
    is_chat = "instruct" in typed.lower()
    if "3.3" in typed:  # Which has no base model.
        name, is_chat = "llama-3.3-70b", True
    title = re.sub(r"(?<=[0-9])b|a(?=[0-9]+b)", lambda letter: letter[0].upper(), name.capitalize())
    if name == "llama-2-7b" or name.startswith("qwen3"):  # These have no such name for it.
        is_chat = False
    return f"{owner}/{title}{'-Instruct' * is_chat}{_HUB_ENDINGS.get(name, '')}"


def _described(given: Mapping[str, Any]) -> Subject:
    source = str(given["name"])[:200] if given.get("name") else None
    name = source or Message("planner.unnamed_model")
    if configs.is_config(given):
        shape, notes = configs.read(given)
        return Subject(name, shape, source, tuple(notes))
    sizes = {
        _OTHER_KEYS.get(key, key): value
        for key, value in given.items()
        if value is not None and key not in _ABOUT_IT
    }
    return Subject(name, Shape.model_validate(sizes), source)


def _usual_shape(parameters: int) -> Shape:
    """About 100 times as wide as deep, or 40 if small, with the MLP sized to give the count."""
    if not _SMALLEST_PARAMETERS <= parameters <= _LARGEST_PARAMETERS:
        size = quantities.in_words(parameters)
        raise FieldError("", Message("planner.size_out_of_range", size=size))
    is_large = parameters >= 7e8
    width = (parameters * (100 if is_large else 40) / 12) ** (1 / 3)
    unit, head_dim, vocab = (1024, 128, 128256) if is_large else (256, 64, 32000)
    hidden = round(width / unit) * unit
    # The embedding must leave most of a small model to its blocks.
    hidden = max(256, min(hidden, parameters // (2 * vocab) // unit * unit))
    heads = hidden // head_dim
    kv_heads = 8 if is_large else heads
    attention = 2 * hidden * (hidden + kv_heads * head_dim)
    blocks = parameters - vocab * hidden * (2 if parameters > 4e9 else 1)
    layers = max(2, round(blocks / (attention + 9 * hidden**2)))
    ffn = round((blocks / layers - attention) / (3 * hidden) / 16) * 16
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        ffn=ffn,
        vocab=vocab,
        tied_embeddings=parameters <= 4e9,
    )
