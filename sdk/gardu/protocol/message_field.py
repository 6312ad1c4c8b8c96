"""A `Message` as a field of what an agent sends."""

import json
import re
from functools import partial
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from gardu.messages import Message, verbatim

_MAX_DEPTH = 20
_MAX_JSON_LENGTH = 50_000  # Room for 8,000 characters of a log, each of them escaped.
_CODE = re.compile(r"[a-z_]{1,40}\.[a-z0-9_]{1,80}")
# Parameters quote logs and file names, which may hold what a database or JSON cannot.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_LINE_BREAKING = re.compile(r"[\x01-\x1f\x7f-\x9f\u2028\u2029]")


def _validate(value: object, *, is_one_line: bool) -> Message:
    if isinstance(value, str):  # As an agent of release 0.1.0 sends it.
        value = verbatim(value)
    if isinstance(value, Message):
        value = value.to_json()
    cleaned = _clean(value, is_one_line, depth=0)
    if not isinstance(cleaned, dict):
        raise ValueError("must be text, or a code with parameters")
    if len(json.dumps(cleaned, ensure_ascii=False, allow_nan=False)) > _MAX_JSON_LENGTH:
        raise ValueError("is too long")
    return Message.from_json(cleaned)


def _clean(value: object, is_one_line: bool, depth: int) -> object:
    if depth > _MAX_DEPTH:
        raise ValueError("is nested too deeply")
    if isinstance(value, str):
        text = _UNSTORABLE.sub("?", value.replace("\0", ""))
        return _LINE_BREAKING.sub(" ", text) if is_one_line else text
    if isinstance(value, list):
        return [_clean(item, is_one_line, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    code, params = value.get("code"), value.get("params")
    if not (isinstance(code, str) and _CODE.fullmatch(code) and isinstance(params, dict)):
        raise ValueError("needs a code and parameters")
    if not all(name.isidentifier() for name in params):
        raise ValueError("has a parameter without a proper name")
    cleaned = {name: _clean(item, is_one_line, depth + 1) for name, item in params.items()}
    return {"code": code, "params": cleaned}


_AS_JSON = PlainSerializer(Message.to_json)
AnyMessage = Annotated[Message, PlainValidator(partial(_validate, is_one_line=False)), _AS_JSON]
OneLineMessage = Annotated[Message, PlainValidator(partial(_validate, is_one_line=True)), _AS_JSON]
