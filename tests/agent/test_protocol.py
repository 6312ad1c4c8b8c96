import json

import pytest
from pydantic import ValidationError

from gardu.messages import Message, sentences, verbatim
from gardu.protocol.agent import Condition, Failure


def received(message):
    return Failure.model_validate_json(json.dumps({"code": "job_failed", "message": message}))


def test_a_message_crosses_the_wire_whole():
    message = sentences(verbatim("a"), Message("agent.of_a_later_release", count=2, names=["b"]))
    sent = Failure(code="job_failed", message=message).model_dump_json()
    assert Failure.model_validate_json(sent).message == message


def test_the_plain_text_of_an_older_agent_is_kept():
    assert received("it {failed}.\n  twice").message == verbatim("it {failed}.\n  twice")
    old = '{"fault": "GPU 1 is gone", "self_test": {"id": "t", "problem": "so is GPU 2"}}'
    condition = Condition.model_validate_json(old)
    assert str(condition.fault) == "GPU 1 is gone"
    assert str(condition.self_test.problem) == "so is GPU 2"


def test_what_cannot_be_stored_or_shown_on_one_line_is_replaced():
    quoted = sentences(verbatim("a\0b\udcff\nc"))
    assert str(Failure(code="job_failed", message=quoted).message) == "ab?\nc"
    assert str(Condition(fault=quoted).fault) == "ab? c"


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(7, id="number"),
        pytest.param("x" * 60_000, id="too-long"),
        pytest.param({"code": "a.b", "params": {"c": float("nan")}}, id="not-json"),
        pytest.param({"code": "../a.b", "params": {}}, id="bad-code"),
        pytest.param({"code": "a.b", "params": {"\0": 1}}, id="bad-name"),
        pytest.param({"code": "a.b", "params": {"c": {"code": 1, "params": {}}}}, id="bad-inner"),
        pytest.param({"code": "a.b", "params": {"c": json.loads("[" * 30 + "]" * 30)}}, id="deep"),
    ],
)
def test_a_malformed_message_is_refused(message):
    with pytest.raises(ValidationError):
        received(message)
