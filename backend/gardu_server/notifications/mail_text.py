"""The subject and body of each event's email."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from gardu.messages import Language, Message
from gardu_server.core import dates
from gardu_server.notifications.events import Event


def render(
    event: str, data: Mapping[str, Any], language: Language, zone: ZoneInfo
) -> tuple[str, str]:
    params = {name: _format(name, value, language, zone) for name, value in data.items()}
    scope = [data[name] for name in ("project", "member_id") if data.get(name)]
    params["scope"] = scope or Message("notifications.mail_whole_organisation")
    name = event.replace(".", "_")
    subject = Message(f"notifications.mail_subject_{name}", **params).render(language)
    body = Message(f"notifications.mail_body_{name}", **params).render(language)
    if event == Event.BUDGET_ALERT and data["hard_stop"] and data["percent"] >= 100:
        body += " " + Message("notifications.mail_budget_stops_jobs").render(language)
    if data.get("is_last_of_hour"):
        body += "\n\n" + Message("notifications.mail_last_of_hour").render(language)
    return subject, body


def _format(name: str, value: Any, language: Language, zone: ZoneInfo) -> object:
    if value is None:
        return "-"
    match name:
        case "reason":
            text = value["message"]
            if isinstance(text, dict):  # Release 0.1.0 queued English text.
                text = Message.from_json(text).render(language)
            # Later lines may quote the job's log, which does not belong in an email.
            return f"{value['code']}: " + text.partition("\n")[0]
        case "lasts_seconds":
            return dates.duration(value, language)
        case "month":
            return dates.month(value, language)
        case "due_on":
            return dates.day(date.fromisoformat(value), language)
        case "at":
            return dates.moment(datetime.fromisoformat(value).astimezone(zone), language)
    return value
