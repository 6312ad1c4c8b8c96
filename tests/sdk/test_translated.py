"""The SDK's errors and answers, in the reader's language."""

from datetime import date, datetime
from typing import Annotated, Literal

import pytest
from pydantic import Field, TypeAdapter, ValidationError

from gardu.errors import InputError
from gardu.messages import message_of
from gardu.planner import ownership, plans
from gardu.planner.request import PlanRequest
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.fields import explain
from gardu.spec.job import JobSpec
from gardu.spec.loading import load_spec
from gardu.spec.pool import PoolSpec


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, 1),
        (int, "a"),
        (int, 1.5),
        (bool, "perhaps"),
        (list[int], 1),
        (date, "2027-13-01"),
        (datetime, "20x"),
        (Literal["a"], "b"),
        (Literal["a", "b", "c"], "d"),
        (Annotated[float, Field(le=10**9)], 2e9),
        (Annotated[float, Field(gt=0.5)], 0),
        (Annotated[str, Field(min_length=1)], ""),
        (Annotated[str, Field(max_length=2)], "abc"),
        (Annotated[list[int], Field(max_length=2)], [1, 2, 3]),
    ],
)
def test_pydantics_errors_keep_their_meaning_and_are_translated(kind, value):
    with pytest.raises(ValidationError) as refusal:
        TypeAdapter(kind).validate_python(value)
    [error] = refusal.value.errors()
    _, message = explain(error)
    pydantics = error["msg"].partition(" should ")[2].replace(" after validation", "")
    assert str(message) == f"must {pydantics}"
    assert "must" not in message.render("id")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("nodes: dua\ncommand: a\n", "baris 1: nodes: "),
        ("command: a\nrecipe: {name: pretrain, layout: {tp: 3}}\n", "baris 2: recipe.layout: "),
        ("command: 'a\n", "yang dimulai di baris 1"),
    ],
)
def test_a_spec_files_problem_is_translated_whole(tmp_path, text, expected):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        load_spec(tmp_path / "job.yaml")
    message = message_of(refusal.value)
    assert expected in message.render("id")
    assert "common.verbatim" not in str(message.to_json())


@pytest.mark.parametrize(
    "asked",
    [
        {"model": "7B", "tokens": "2B", "deadline": "1m", "budget_idr": 5, "max_gpus": 8},
        {"model": "llama-3.1-405b", "task": "serve", "gpus": 1, "concurrency": 1},
        {"model": "llama-3.1-8b", "task": "lora", "gpus": 1},
    ],
)
def test_a_plan_is_worded_in_the_language_asked_for(asked):
    def texts(language):
        plan = plans.plan(PlanRequest.model_validate(asked), language=language)
        return [plan.understood, *filter(None, [plan.reason]), *plan.notes]

    for english, indonesian in zip(texts("en"), texts("id"), strict=True):
        assert english != indonesian
        assert "planner." not in english + indonesian


def test_an_assumption_means_what_the_request_says_of_it():
    for assumption in ownership.compare(ownership.BuyOrRentRequest()).assumptions:
        field = ownership.BuyOrRentRequest.model_fields[assumption.name]
        assert assumption.meaning == field.description


@pytest.mark.parametrize("spec", [JobSpec, EndpointSpec, PoolSpec])
def test_every_field_of_a_spec_is_described(spec):
    schema = spec.model_json_schema()
    for model in (schema, *schema.get("$defs", {}).values()):
        for name, field in model["properties"].items():
            assert "description" in field or "const" in field, f"{model['title']}.{name}"
