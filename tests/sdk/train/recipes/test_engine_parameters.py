"""What the engine `transformers` is asked, and what is refused first."""

import asyncio
import json
from dataclasses import replace
from itertools import combinations

import httpx2
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from transformers import GenerationConfig

from gardu.spec.recipes.serve import Serve
from gardu.train._recipes.debug_model import make_debug_model
from gardu.train._recipes.serve.filters import StopFilter, joined
from gardu.train._recipes.serve.front import Front
from gardu.train._recipes.serve.generation import translator_for
from gardu.train._recipes.serve.parameters import Chat, Completion, Refused

HELLO = [{"role": "user", "content": "Halo"}]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
DEFAULTS = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "stop": []}
DEFAULTS |= {"top_p": 1, "user": "u", "stream": False, "seed": None}
CHAT_DEFAULTS = {"response_format": {"type": "text"}, "tool_choice": "auto", "tools": []}
CHAT_DEFAULTS |= {"logprobs": False, "store": False, "modalities": ["text"], "metadata": {"a": "b"}}
CHAT_DEFAULTS |= {"parallel_tool_calls": False, "service_tier": "auto", "reasoning_effort": None}


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        folder = make_debug_model()
    return translator_for(Serve.model_construct(max_model_len=None, engine_args=[]), folder)


def translated(translator, kind, **more):
    needed = {"messages": HELLO} if kind is Chat else {"prompt": "Halo"}
    return translator.body_for_engine(kind.read({"model": "m"} | needed | more))


def saying(part):
    return [{"role": "user", "content": [part]}]


def test_the_defaults_that_clients_send_change_nothing(translator):
    assert translated(translator, Chat, **DEFAULTS, **CHAT_DEFAULTS) == translated(translator, Chat)
    own = {"best_of": 1, "echo": False, "logprobs": None, "suffix": "", "prompt": ["Halo"]}
    plain = translated(translator, Completion)
    assert translated(translator, Completion, **DEFAULTS, **own) == plain


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((kind, "n", 2) for kind in (Chat, Completion)),
        (Chat, "response_format", {"type": "json_object"}),
        (Chat, "tool_choice", "required"),
        (Chat, "tool_choice", TOOLS[0]),
        (Chat, "tools", TOOLS),
        (Chat, "functions", [{"name": "f"}]),
        (Chat, "frequency_penalty", 0.5),
        (Chat, "presence_penalty", -1),
        (Chat, "logprobs", True),
        (Chat, "reasoning_effort", "low"),
        (Chat, "modalities", ["audio"]),
        (Chat, "store", True),
        (Chat, "temperature", -1),
        (Chat, "max_tokens", 0),
        (Chat, "max_tokens", "5"),
        (Chat, "stop", [""]),
        (Chat, "logit_bias", {"257": 1}),
        (Chat, "logit_bias", {"the": 1}),
        (Chat, "generation_config", "{}"),
        (Chat, "chat_template_kwargs", {"truncation": True}),
        (Chat, "messages", [{"role": "usr", "content": "a"}]),
        (Chat, "messages", saying({"type": "image_url", "image_url": {"url": "data:,"}})),
        (Chat, "messages", saying({"type": "file", "file": {}})),
        (Chat, "messages", saying({"type": "text"})),
        pytest.param(Chat, "messages", saying({"type": "text", "text": "a" * 1024}), id="long"),
        (Completion, "logprobs", 0),
        (Completion, "best_of", 2),
        (Completion, "echo", True),
        (Completion, "suffix", "end"),
        (Completion, "prompt", ["a", "b"]),
        (Completion, "prompt", [1]),
        (Completion, "prompt", ""),
        (Completion, "temprature", 0),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translator, kind, name, value):
    with pytest.raises(Refused, match=f"^'{name}"):
        translated(translator, kind, **{name: value})


@pytest.mark.parametrize(
    ("kind", "openais"), [(Chat, chat_params), (Completion, completion_create_params)]
)
def test_only_hints_take_any_value(translator, kind, openais):
    taken = set()
    for name in openais.CompletionCreateParamsStreaming.__annotations__:
        try:
            translated(translator, kind, **{name: [[0.5]]})
            taken.add(name)
        except Refused:
            pass
    hints = {"metadata", "prediction", "safety_identifier"}
    assert {name for name in taken if not name.startswith("prompt_cache_")} <= hints


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [
        ({}, {}, {"do_sample": False}),
        ({}, {"temperature": 0.7}, {"do_sample": True, "temperature": 0.7, "top_k": 0}),
        ({}, {"top_p": 0.5}, {"do_sample": True, "top_p": 0.5, "top_k": 0}),
        ({"do_sample": True, "top_k": 20}, {}, {"do_sample": True, "top_k": 20}),
        ({"do_sample": True}, {"temperature": 0, "top_p": 0.5}, {"do_sample": False}),
    ],
)
def test_sampling_follows_the_request_before_the_model(translator, own, asked, expected):
    body = translated(replace(translator, defaults=GenerationConfig(**own)), Chat, **asked)
    assert json.loads(body["generation_config"]) == expected


def test_tools_reach_a_model_that_calls_them_unless_the_choice_is_none(translator):
    able = replace(translator, calls_tools=True)
    assert translated(able, Chat, tools=TOOLS)["tools"] == TOOLS
    assert translated(able, Chat, tools=TOOLS, tool_choice="none")["tools"] is None


def answer_with_calls(translator, arguments, **asked):
    """Through `Front`, from an engine that streams a call with each of these arguments."""
    calls = [{"function": {"name": "look_up", "arguments": text}} for text in arguments]
    choices = [{"delta": {"tool_calls": [call]}} for call in calls]
    choices.append({"delta": {}, "finish_reason": "tool_calls"})

    async def engine(scope, receive, send):
        events = "".join(f"data: {json.dumps({'choices': [one]})}\n\n" for one in choices)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": events.encode()})

    async def post():
        front = httpx2.ASGITransport(Front(engine, replace(translator, calls_tools=True)))
        async with httpx2.AsyncClient(transport=front, base_url="http://localhost") as client:
            body = {"model": "m", "messages": HELLO} | asked
            return await client.post("/v1/chat/completions", json=body)

    return asyncio.run(post())


def strict_tool(schema):
    function = {"name": "look_up", "strict": True, "parameters": schema}
    return [{"type": "function", "function": function}]


def test_without_parallel_calls_the_answer_ends_at_the_first(translator):
    answer = answer_with_calls(translator, ["1", "2"], tools=TOOLS, parallel_tool_calls=False)
    [choice] = answer.json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"], choice["finish_reason"]) == ("1", "tool_calls")


def test_a_strict_tool_is_called_only_as_its_schema_says(translator):
    tools, good = strict_tool({"required": ["city"]}), '{"city": "Bogor"}'
    answer = answer_with_calls(translator, [good, good], tools=tools).json()
    assert len(answer["choices"][0]["message"]["tool_calls"]) == 2
    refusal = answer_with_calls(translator, [good, '{"town": 1}'], tools=tools)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")
    stream = answer_with_calls(translator, ['{"town": 1}'], tools=tools, stream=True).text
    assert ("town" in stream, '"code": 400' in stream) == (False, True)


def test_a_strict_schema_opens_no_file(translator, tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    refusal = answer_with_calls(translator, ["{}"], tools=strict_tool({"$ref": path.as_uri()}))
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")


def test_continuous_batching_refuses_what_it_would_ignore(translator):
    batching = replace(translator, is_batching=True)
    assert translated(batching, Chat, temperature=0) == translated(translator, Chat)
    for name, value in {"temperature": 1, "logit_bias": {"1": 1}}.items():
        with pytest.raises(Refused, match=name):
            translated(batching, Chat, **{name: value})


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("ya.END no", ["END"], ("ya.", "stop")),
        ("aaabc", ["aab"], ("a", "stop")),
        ("x終わりy", ["never", "終わり"], ("x", "stop")),
        ("abcd", ["abcd", "bc"], ("a", "stop")),
        ("ENDed", ["END"], ("", "stop")),
        ("ENx EN", ["END"], ("ENx EN", "length")),
    ],
)
def test_no_stop_string_leaks_however_it_is_split(text, stops, expected):
    for first, second in combinations(range(len(text) + 1), 2):
        pieces = text[:first], text[first:second], text[second:]
        choices = [{"delta": {"content": piece}} for piece in pieces]
        choices.append({"delta": {}, "finish_reason": "length"})
        cutter = StopFilter(stops)
        events = [cutter.filtered({"choices": [one]}) for one in choices if not cutter.has_stopped]
        [choice] = joined(events, {})["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == expected
