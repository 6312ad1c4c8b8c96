import pytest

from gardu.messages import Message, verbatim
from gardu_server.core.tables import MessageText

COLUMN = MessageText()


@pytest.mark.parametrize(
    "text", ["Demo credit", "", '{"message": {"code": oops', '{"message": {"code": "a.b"}}']
)
def test_text_of_the_first_release_is_read_as_it_is(text):
    assert COLUMN.process_result_value(text, None) == verbatim(text)


def test_a_note_that_copies_a_stored_message_stays_text():
    copied = COLUMN.process_bind_param(Message("billing.note_overrun"), None)
    stored = COLUMN.process_bind_param(verbatim(copied), None)
    assert str(COLUMN.process_result_value(stored, None)) == copied
