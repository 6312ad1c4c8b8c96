"""Tools, tool calls and reasoning: all of a row is trained on, or the row is refused."""

import json
import re
from pathlib import Path

import pytest

from gardu.errors import InputError
from gardu.spec.recipes import catalogue
from gardu.train._recipes.batch_infer.generation import prompt_text
from gardu.train._recipes.debug_model import make_debug_model
from gardu.train._recipes.finetune import tokenizing
from gardu.train._recipes.pretrained import load_tokenizer
from gardu.train._recipes.row_shapes import Columns
from gardu.train._recipes.rows import Row, RowProblem, locating_problems

WEATHER = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
ASKED, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
RESULT = {"role": "tool", "tool_call_id": "c1", "name": "weather", "content": "31"}
ARGUMENTS = {"city": "Solo"}
CALL = '<tool_call>[c1] {"name": "weather", "arguments": {"city": "Solo"}}</tool_call>'
TOOL = '<tool>{"name": "weather", "parameters": {"type": "object"}}</tool>\n'

TEXT_ONLY = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}: {{ m.content }}"
    "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
LAST_REASONING = TEXT_ONLY.replace(
    "{{ m.content }}",
    "{{ '(%s)' % m.reasoning_content if loop.last and m.reasoning_content }}{{ m.content }}",
)
NO_IDS = TEXT_ONLY.replace("'user',", "'user', 'tool',").replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
)


@pytest.fixture(scope="module")
def debug_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        return make_debug_model()


@pytest.fixture
def tokenizer(debug_folder):
    return load_tokenizer(debug_folder)


def calling(arguments=ARGUMENTS, call_id="c1"):
    call = {"id": call_id, "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def trained(tokenizer, fields, as_chat=True):
    """Each example's text, with what is learnt in «»."""
    row, texts = Row(7, fields), []
    with locating_problems(Path("rows.jsonl"), row):
        marked = tokenizing.mark(tokenizer, Columns().example(row), as_chat=as_chat)
    for tokens in tokenizing.encode(tokenizer, marked):
        parts = (f"«{tokenizer.decode(t)}»" if t >= 0 else tokenizer.decode(~t) for t in tokens)
        texts.append("".join(parts).replace("»«", "").replace("<|end|>", "$"))
    return texts


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [ASKED, calling(), RESULT, ANSWER], "tools": TOOLS},
        {"messages": [ASKED, calling(json.dumps(ARGUMENTS)), RESULT, ANSWER], "tools": [WEATHER]},
        {"messages": json.dumps([ASKED, calling(), RESULT, ANSWER]), "tools": json.dumps(TOOLS)},
        {"prompt": [ASKED, calling(), RESULT], "completion": "A", "functions": [WEATHER]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q", "image_url": None}]},
                calling(),
                RESULT | {"content": [{"type": "text", "text": "31"}]},
                ANSWER | {"tool_calls": None, "name": None, "reasoning_content": ""},
            ],
            "tools": TOOLS,
        },
    ],
    ids=["objects", "json-arguments", "json-cells", "prompt-and-completion", "parts-and-nulls"],
)
def test_tools_calls_and_results_are_read_and_the_assistants_turns_learnt(tokenizer, fields):
    turns = f"user: Q$assistant: «{CALL}$»tool: [weather] [c1] 31$assistant: «A$»"
    assert trained(tokenizer, fields) == [TOOL + turns]


BARE_CALL = CALL.replace("[c1] ", "")
BARE = {"name": "weather", "arguments": ARGUMENTS}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": [ASKED, ANSWER | {"reasoning": "R"}]}, "«<think>R</think>A$»"),
        ({"prompt": "Q", "answer": "A", "reasoning_content": "R"}, "«<think>R</think>A$»"),
        ({"prompt": "Q", "answer": None, "tool_calls": [BARE]}, f"«{BARE_CALL}$»"),
        ({"messages": [ASKED, {"role": "assistant", "function_call": BARE}]}, f"«{BARE_CALL}$»"),
        (
            {"conversations": [ASKED, {"from": "function_call", "value": json.dumps(BARE)}]},
            f"«{BARE_CALL}$»",
        ),
        (
            {"messages": [ASKED, ANSWER | {"weight": 0}, ASKED | {"name": "Sri"}, ANSWER]},
            "A$user: [Sri] Q$assistant: «A$»",
        ),
        (
            {"messages": [ASKED, calling(), {"role": "tool", "content": {"text": "x", "c": 31}}]},
            f'«{CALL}$»tool: {{"text": "x", "c": 31}}$',
        ),
        (
            {"instruction": "q", "output": "a", "history": [["Q", "A"]]},
            "«A$»user: q$assistant: «a$»",
        ),
    ],
)
def test_other_forms_lose_nothing(tokenizer, fields, expected):
    assert trained(tokenizer, fields) == [f"user: Q$assistant: {expected}"]


def test_a_system_column_goes_before_the_messages(tokenizer):
    fields = {"system": "S", "messages": [ASKED, ANSWER]}
    assert trained(tokenizer, fields) == ["system: S$user: Q$assistant: «A$»"]


def test_a_base_model_is_given_a_template_that_writes_them_all(tokenizer):
    tokenizer.chat_template = None
    tokenizing.give_chat_template(tokenizer)
    fields = {"messages": [ASKED, calling() | {"thinking": "R"}, RESULT, ANSWER], "tools": TOOLS}
    assert trained(tokenizer, fields) == [
        f"{TOOL}User:\nQ\nAssistant:\n«<think>R</think>{CALL}$»\n"
        "Tool:\n[weather] [c1] 31\nAssistant:\n«A$»\n"
    ]


def test_reasoning_that_shows_only_in_the_last_answer_is_learnt_there(tokenizer):
    tokenizer.chat_template = LAST_REASONING
    first, second = (ANSWER | {"reasoning_content": text} for text in ("R1", "R2"))
    assert trained(tokenizer, {"messages": [ASKED, first, ASKED, second]}) == [
        "user: Q$assistant: A$user: Q$assistant: «(R2)A$»",
        "user: Q$assistant: «(R1)A$»",
    ]


def test_a_template_gets_calls_as_it_wants_them_and_results_in_their_order(tokenizer):
    tokenizer.chat_template = NO_IDS
    both = calling({"n": 1}) | {"content": ""}
    both["tool_calls"] += calling({"n": 2}, "c2")["tool_calls"]
    turns = [ASKED, both, RESULT | {"tool_call_id": "c2", "content": "32"}, RESULT]
    assert trained(tokenizer, {"messages": turns}) == [
        'user: Q$assistant: «{"n": 1}{"n": 2}$»tool: 31$tool: 32$'
    ]


@pytest.mark.parametrize(
    ("turns", "more", "problem"),
    [
        ([ASKED, ANSWER], {"tools": TOOLS}, "leaves out 'tools';"),
        ([ASKED, calling()], {}, "leaves out 'tool_calls' of message 2"),
        ([ASKED, calling(), ASKED, ANSWER], {}, "leaves out 'tool_calls' of message 2"),
        ([ASKED, RESULT, ANSWER], {}, "leaves out the tool's content of message 2"),
        ([ASKED, ANSWER], {"system": "S"}, "leaves out the system's content of message 1"),
        ([ASKED, ANSWER | {"thinking": "R"}], {}, "leaves out 'reasoning_content' of message 2"),
        ([ASKED | {"name": "Sri"}, ANSWER], {}, "leaves out 'name' of message 1"),
        ([ASKED, calling('{"city": ')], {}, "a tool call of message 2 must be a JSON object"),
        ([ASKED | {"content": [{"type": "image_url"}]}, ANSWER], {}, "of the type 'image_url'"),
        ([ASKED, ANSWER], {"tools": "weather"}, "'tools' must be a list of JSON objects"),
    ],
)
def test_what_would_be_lost_is_refused_by_its_line(tokenizer, turns, more, problem):
    tokenizer.chat_template = TEXT_ONLY
    with pytest.raises(InputError, match=f"rows.jsonl, line 7: .*{re.escape(problem)}"):
        trained(tokenizer, {"messages": turns} | more)


def test_reasoning_inside_the_content_is_not_lost_either(tokenizer):
    tokenizer.chat_template = TEXT_ONLY.replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.raises(InputError, match="leaves out the <think> part of message 2"):
        trained(tokenizer, {"prompt": "Q", "completion": "<think>R</think>A"})


def test_calls_need_a_chat_template(tokenizer):
    with pytest.raises(InputError, match="has 'tool_calls', which needs chat_template: true"):
        trained(tokenizer, {"messages": [ASKED, calling()]}, as_chat=False)


def test_batch_inference_reads_them_too(tokenizer):
    recipe = catalogue.read({"name": "batch-infer", "model": "debug"})
    fields = {"messages": [ASKED, calling(), RESULT, ANSWER], "tools": TOOLS}
    asked = Columns().question(Row(1, fields))
    text = prompt_text(tokenizer, asked, recipe, is_chat=True).replace("<|end|>", "$")
    assert text == f"{TOOL}user: Q$assistant: {CALL}$tool: [weather] [c1] 31$assistant: "
    tokenizer.chat_template = None
    assert prompt_text(tokenizer, asked, recipe, is_chat=False).startswith(f"{TOOL}User:\nQ\n")
    tokenizer.chat_template = TEXT_ONLY
    with pytest.raises(RowProblem, match="leaves out 'tools'"):
        prompt_text(tokenizer, asked, recipe, is_chat=True)
