"""The ways in which a transfer is held up or ends early."""

from http import HTTPStatus

from gardu.messages import Message

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Failed(Exception):
    """Trying again would not help."""

    def __init__(self, code: str, message: Message) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Interrupted(Failed):
    """The same request may work in a moment."""

    def __init__(self, message: Message) -> None:
        super().__init__("unreachable", message)


class SourceChanged(Failed):
    """What was listed is no longer there, so the transfer must list its source again."""

    def __init__(self, name: str) -> None:
        super().__init__("source_changed", Message("transfers.source_changed", name=shown(name)))


class Stopped(Exception):
    """It was cancelled, another worker has taken it, or this one is shutting down."""


def shown(name: str) -> str:
    """A name from outside may be of any length, and need not be valid Unicode."""
    return name[:200].encode(errors="replace").decode()


def nothing_at(source: str) -> Failed:
    return Failed("not_found", Message("transfers.nothing_there", source=source))


def damaged(name: str) -> Failed:
    return Failed("checksum_mismatch", Message("transfers.damaged", name=shown(name)))


def not_understood(host: str) -> Failed:
    return Failed("bad_answer", Message("transfers.not_understood", host=shown(host)))


def of_status(status: int, host: str, name: str, error_code: str = "") -> Failed:
    """`error_code` is the server's own word for it, such as S3's `NoSuchBucket`."""
    answer = f"{status} {shown(error_code)}".strip()
    facts = {"host": shown(host), "name": shown(name), "answer": answer}
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return Failed("access_denied", Message("transfers.access_denied", **facts))
    if status == HTTPStatus.NOT_FOUND:
        return Failed("not_found", Message("transfers.not_found", **facts))
    if status == HTTPStatus.PRECONDITION_FAILED:
        return SourceChanged(name)
    message = Message("transfers.bad_status", **facts)
    return Interrupted(message) if status in _TRANSIENT_STATUSES else Failed("bad_answer", message)
