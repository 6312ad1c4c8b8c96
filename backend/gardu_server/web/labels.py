"""The labels and colours of the API's codes."""

from gardu.messages import Message, catalogue
from gardu_server.core.translation import translate

_GOOD = "succeeded ready paid approved delivered active booked current enabled on now healthy"
_BUSY = "provisioning starting running stopping updating testing draining retiring"
_WAITING = "queued pending waiting unpaid offered scheduled cordoned drained queue paused skipped"
_BAD = "failed lost overdue declined reversed stopped suspended disabled never over_quota faulty"
_BAD += " refused"
_TONES = {"good": _GOOD, "busy": _BUSY, "wait": _WAITING, "bad": _BAD}
_TONE_OF = {code: tone for tone, codes in _TONES.items() for code in codes.split()}


def label(code: str) -> str:
    """Its entry in `labels.po`, or else the code itself, such as a project's name."""
    has_entry = code and catalogue("en", "labels").gettext(code) != code
    return translate(Message(f"labels.{code}")) if has_entry else code


def choices(*codes: str) -> list[tuple[str, str]]:
    return [(code, label(code)) for code in codes]


def tone_of(code: str) -> str:
    return _TONE_OF.get(code, "plain")
