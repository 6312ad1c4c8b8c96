"""Field types for everything that people send: forgiving about spelling, strict about meaning."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from gardu.errors import FieldError, InputError
from gardu.files.archive import safe_relative_path
from gardu.messages import Message, message_of, verbatim
from gardu.money import MAX_IDR
from gardu.parsing import parse_idr, parse_memory_mib, parse_seconds
from gardu.units import format_mib

MAX_DURATION_SECONDS = 366 * 86400
_LEAST_MEMORY_MIB, _MOST_MEMORY_MIB = 16, 2**30
# Pydantic's error types that have an entry `pydantic_TYPE`, whose parameters are their `ctx`.
_PLAIN_ERROR_TYPES = {
    *("string_type", "string_unicode", "string_pattern_mismatch", "bool_type", "bool_parsing"),
    *("int_type", "int_parsing", "int_from_float", "float_type", "float_parsing", "finite_number"),
    *("multiple_of", "list_type", "tuple_type", "date_type", "datetime_type", "timezone_aware"),
    *("extra_forbidden", "json_invalid"),
}


class TypedFloat(float):
    """A JSON number that remembers its spelling, so that `3.10` and `500.000` keep their zeros."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _as_typed(value: object) -> object:
    if isinstance(value, TypedFloat):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _storable(text: str) -> str:
    if re.search("[\x00\ud800-\udfff]", text):
        raise ValueError(Message("spec.unstorable"))
    return text


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise ValueError(Message("spec.not_one_line"))
    return text


def _trimmed(value: object) -> object:
    value = _as_typed(value)
    return _storable(value).strip() if isinstance(value, str) else value


def fold_case(value: object) -> object:
    value = _trimmed(value)
    return unicodedata.normalize("NFKC", value).lower() if isinstance(value, str) else value


def _slug(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", text):
        raise ValueError(Message("spec.not_a_slug", text=text))
    return text


def listed(value: object) -> object:
    """One item may be given bare."""
    return value if isinstance(value, list | tuple | dict) else [value]


def comma_separated(value: object) -> object:
    """A list of names, which may also be given as `a, b` or one on each line."""
    items = listed(value)
    if not isinstance(items, list | tuple):
        return items
    found: list[object] = []
    for item in items:
        parts = re.split(r"[,;\r\n]", item) if isinstance(item, str) else []
        found += [part for part in parts if part.strip()] or [item]
    return found


def assignments(value: object) -> object:
    """Names with values, which may also be a list of `NAME=VALUE`, as Compose writes them."""
    if isinstance(value, list | tuple):
        return _each_once(value)
    if not isinstance(value, str) or "=" not in value:
        return value
    if re.fullmatch(r"\w+=[^\"'\n]*[ ,;]\w+=.*\n?", value):  # One variable, or several?
        raise ValueError(Message("spec.one_assignment_a_line"))
    return dotenv_pairs(value)


def dotenv_pairs(text: str) -> dict[object, object]:
    """One NAME=VALUE on each line, with the comments, quotes and `export` of a `.env` file."""
    pairs = []
    for line in text.split("\n"):
        name, equals, value = line.strip().removeprefix("export ").partition("=")
        if name.startswith("#") or not (name or equals):
            continue
        if not equals:
            raise ValueError(Message("spec.one_assignment_a_line"))
        pairs.append({name.strip(): re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())})
    return _each_once(pairs)


def _each_once(items: Iterable[object]) -> dict[object, object]:
    found: dict[object, object] = {}
    for item in items:
        for name, text in _assigned(item):
            if name in found:
                raise ValueError(Message("spec.given_twice", name=str(name)[:60]))
            found[name] = text
    return found


def _assigned(item: object) -> list[tuple[object, object]]:
    if isinstance(item, dict):
        is_kubernetes_style = item.keys() == {"name", "value"} and isinstance(item["name"], str)
        return [(item["name"], item["value"])] if is_kubernetes_style else list(item.items())
    name, equals, text = str(item).partition("=")
    if not (equals and isinstance(item, str)):
        raise ValueError(Message("spec.no_value", text=str(item)[:60]))
    return [(name.strip(), text)]


def _image(text: str) -> str:
    part = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
    registry = r"([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?/)?"
    ending = r"(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?"
    if not re.fullmatch(f"{registry}{part}(/{part})*{ending}", text, re.ASCII):
        raise ValueError(Message("spec.not_an_image"))
    return text


def _volume_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", text):
        raise ValueError(Message("spec.not_a_volume_name", text=text[:70]))
    return text


def volume_variable(name: str) -> str:
    """The variable that holds a volume's path."""
    return f"GARDU_VOLUME_{name.upper().replace('-', '_')}"


def path_in_volume(text: str) -> str:
    """With no slash at either end; the volume's root is empty."""
    try:
        return safe_relative_path(_storable(text).lstrip("/"))
    except ValueError as error:
        problem = Message("spec.not_a_volume_path", text=text[:200], problem=message_of(error))
        raise InputError(problem) from None


def _count(value: object) -> object:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    text = _trimmed(value)
    if not isinstance(text, str) or not re.fullmatch(r"[+-]?[0-9]{1,18}(\.0{1,2})?", text):
        raise ValueError(Message("spec.not_a_whole_number", text=str(text)[:40]))
    return int(text.partition(".")[0])


def _decimal(value: object) -> object:
    text = _trimmed(value)
    if not isinstance(text, str):
        return value
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", text):
        raise ValueError(Message("spec.ambiguous_decimal", text=text))
    return text.replace(",", ".")


def _percent(value: object) -> object:
    text = _trimmed(value)
    return _decimal(text.removesuffix("%") if isinstance(text, str) else text)


def _hundredths(percent: float) -> float:
    if round(percent, 2) != percent:
        raise ValueError(Message("spec.two_decimals"))
    return percent


def _email(text: str) -> str:
    # Nothing that could end one address in a header and begin another.
    part = r"""[^@\s<>(),;:\\"\[\]]+"""
    if not re.fullmatch(rf"{part}@([\w-]+\.)+[\w-]+", text) or "=?" in text:
        raise ValueError(Message("spec.not_an_email"))
    return text.lower()


def _rupiah(value: object) -> object:
    text = _as_typed(value)
    return parse_idr(text) if isinstance(text, str) else value


def _seconds(value: object) -> object:
    text = _as_typed(value)
    return parse_seconds(text) if isinstance(text, str) else value


def _cpus(value: object) -> object:
    """Also in thousandths, as Kubernetes writes them: `500m`."""
    text = _trimmed(value)
    if isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}m", text):
        return int(text.removesuffix("m")) / 1000
    return _decimal(value)


def _memory(value: object) -> object:
    text = _as_typed(value)
    if not isinstance(text, str):
        return value
    size_mib = parse_memory_mib(text)
    if not _LEAST_MEMORY_MIB <= size_mib <= _MOST_MEMORY_MIB:
        least, most = _LEAST_MEMORY_MIB * 2**20, _MOST_MEMORY_MIB * 2**20
        raise ValueError(Message("spec.memory_range", least_bytes=least, most_bytes=most))
    return format_mib(size_mib)


def _moment(value: object) -> object:
    text = _trimmed(value)
    if not isinstance(text, str):
        return value
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(Message("spec.not_a_time", text=text[:40])) from None


Text = Annotated[str, BeforeValidator(_as_typed), AfterValidator(_storable)]
_ONE_LINE = BeforeValidator(_trimmed), AfterValidator(_one_line)
Name = Annotated[str, Field(min_length=1, max_length=100), *_ONE_LINE]
Note = Annotated[str, Field(max_length=500), *_ONE_LINE]
Email = Annotated[Note, AfterValidator(_email)]
Slug = Annotated[str, Field(max_length=63), BeforeValidator(fold_case), AfterValidator(_slug)]
VolumeName = Annotated[str, BeforeValidator(fold_case), AfterValidator(_volume_name)]
VolumePath = Annotated[str, AfterValidator(path_in_volume)]
Image = Annotated[str, Field(max_length=255), BeforeValidator(_trimmed), AfterValidator(_image)]
Count = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_count)]
PositiveCount = Annotated[Count, Field(ge=1)]
Whole = Annotated[int, BeforeValidator(_count)]
Moment = Annotated[datetime, BeforeValidator(_moment)]
Hours = Annotated[float, Field(ge=0, le=10**9), BeforeValidator(_decimal)]
Gigabytes = Hours
Percent = Annotated[
    float, Field(ge=0, le=100), BeforeValidator(_percent), AfterValidator(_hundredths)
]
Rupiah = Annotated[
    int, Field(ge=0, le=MAX_IDR), BeforeValidator(_rupiah, json_schema_input_type=int | str)
]
Seconds = Annotated[
    int,
    Field(ge=0, le=MAX_DURATION_SECONDS),
    BeforeValidator(_seconds, json_schema_input_type=int | str),
]
Cpus = Annotated[
    float,
    Field(ge=0.1, le=10**5, allow_inf_nan=False),
    BeforeValidator(_cpus),
    AfterValidator(_hundredths),
]
Memory = Annotated[str, BeforeValidator(_memory)]
Period = Annotated[Seconds, Field(ge=1)]
AnyCase = BeforeValidator(fold_case)


class Input(BaseModel):
    """Something that a person wrote. An unknown key is refused, with the nearest right name."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        known = cls.model_fields
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                shown = str(key)[:60].encode(errors="replace").decode()
                raise FieldError(shown, _unknown_key(shown, list(known)))
        return given


def _unknown_key(key: str, known: list[str]) -> Message:
    tidy = key.lower().replace("-", "_")
    near = [name for name in known if len(tidy) > 2 and name.startswith(tidy)]
    near = near or difflib.get_close_matches(tidy, known, n=1)
    if near:
        return Message("spec.unknown_key_near", near=near[0])
    return Message("spec.unknown_key", keys=known)


def without_nulls(given: object, model: type[BaseModel]) -> object:
    """For a model in which null means absent. An unknown key stays, so that it is refused."""
    if not isinstance(given, dict):
        return given
    return {k: v for k, v in given.items() if v is not None or k not in model.model_fields}


def explain(error: Mapping[str, Any]) -> tuple[tuple[str, ...], Message]:
    """Turn one of Pydantic's errors into the path of its field and a message."""
    path = tuple(str(step) for step in error["loc"] if step != "[key]")
    kind, context = error["type"], error.get("ctx", {})
    if kind != "value_error":
        return path, _built_in_problem(kind, context) or verbatim(error["msg"])
    cause = context["error"]
    if isinstance(cause, FieldError):
        return (*path, cause.field), cause.problem
    return path, message_of(cause)


def first_problem(error: ValidationError) -> FieldError:
    path, problem = explain(error.errors()[0])
    return FieldError(".".join(path), problem)


def _built_in_problem(kind: str, context: Mapping[str, Any]) -> Message | None:
    match kind:
        case "missing":
            return Message("spec.required")
        case "dict_type" | "model_type" | "model_attributes_type":
            return Message("spec.not_a_mapping")
        case "greater_than" | "greater_than_equal" | "less_than" | "less_than_equal":
            [limit] = context.values()
            is_whole = isinstance(limit, float) and limit.is_integer()
            return Message(f"spec.bound_{kind}", limit=int(limit) if is_whole else limit)
        case "string_too_short" | "string_too_long" | "too_short" | "too_long":
            count = context.get("min_length", context.get("max_length"))
            return Message(f"spec.length_{kind}", count=count, given=context.get("actual_length"))
        case "literal_error" | "enum":
            others, _, last = context["expected"].rpartition(" or ")
            if others:
                return Message("spec.not_a_choice", others=others, last=last)
            return Message("spec.not_the_value", value=last)
        case "datetime_from_date_parsing" | "date_from_datetime_parsing":
            return Message(f"spec.unparsed_{kind}", detail=_date_problem(context["error"]))
    return Message(f"spec.pydantic_{kind}", **context) if kind in _PLAIN_ERROR_TYPES else None


def _date_problem(text: str) -> Message:
    """Pydantic gives these as text alone."""
    known = (
        Message("spec.date_too_short"),
        Message("spec.date_bad_year"),
        Message("spec.date_bad_separator"),
        Message("spec.date_bad_month"),
        Message("spec.date_bad_day"),
    )
    return next((message for message in known if str(message) == text), verbatim(text))
