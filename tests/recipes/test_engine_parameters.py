"""What the engine `transformers` is asked, and what is refused first."""

import json
from dataclasses import replace
from itertools import combinations

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from transformers import GenerationConfig

from gardu.recipes.serve import Serve
from gardu.train._recipes.debug_model import make_debug_model
from gardu.train._recipes.serve.generation import translator_for
from gardu.train._recipes.serve.parameters import Chat, Completion, Refused
from gardu.train._recipes.serve.stopping import StopFilter, joined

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
    with pytest.raises(Refused, match="parallel_tool_calls"):
        translated(able, Chat, tools=TOOLS, parallel_tool_calls=False)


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
