from zoneinfo import ZoneInfo

import pytest

from gardu.messages import Message, lines, verbatim
from gardu_server.notifications import events, mail

JAKARTA = ZoneInfo("Asia/Jakarta")
AMOUNTS = "cost refunded before after amount balance debt spent total owed credited usage"
DATA = {
    **{f"{name}_idr": 1500 for name in [*AMOUNTS.split(), "closing_balance"]},
    **dict.fromkeys(("id", "name", "number", "subject_id", "cause"), "x"),
    "spending_idr_per_hour": 1500,
    "lasts_seconds": 5400,
    "percent": 80,
    "hard_stop": False,
    "month": "2027-01",
    "due_on": "2027-03-03",
    "at": "2027-01-15T18:05:00+00:00",
    "reason": {"code": "hung", "message": "It hung.\nIts log."},
}
DATA |= {"kind": "outputs", "free_bytes": 20 * 10**9, "price_idr_per_gb_month": 1500}


@pytest.mark.parametrize("language", ["en", "id"])
def test_every_mailed_event_has_a_subject_and_a_body(language):
    for event in events.MAILED:
        for text in mail.render(event, DATA, language, JAKARTA):
            assert not any(raw in text for raw in ("notifications.", "1500", "2027-")), event


@pytest.mark.parametrize(
    ("language", "start"),
    [("en", "From 16 January 2027, 01:05 WIB,"), ("id", "Mulai 16 Januari 2027, 01.05 WIB,")],
)
def test_a_time_is_written_in_the_operators_zone(language, start):
    _, body = mail.render("endpoint.price_notice", DATA, language, JAKARTA)
    assert body.startswith(start)


def test_a_reason_is_translated_unless_it_was_queued_as_text_and_shows_no_log():
    message = lines(Message("common.not_found", noun="job"), verbatim("Its log."))
    reason = {"code": "hung", "message": message.to_json()}
    _, new = mail.render("job.failed", DATA | {"reason": reason}, "id", JAKARTA)
    _, old = mail.render("job.failed", DATA, "id", JAKARTA)
    assert "dengan alasan hung: job tidak ditemukan." in new
    assert "dengan alasan hung: It hung.\n" in old
    assert "Its log" not in new + old
