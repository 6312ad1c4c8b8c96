"""Text as editors save it: UTF-8, UTF-16 or UTF-32, with any line ends."""

import json
from collections.abc import Iterator
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import Message


class NotText(InputError):
    """Also what a Windows-1252 file gives, since nothing tells it from UTF-8 with a stray byte."""

    def __init__(self, error: UnicodeDecodeError, lines_before: int = 0) -> None:
        before = error.object[: error.start].decode(error.encoding, "replace")
        self.line = lines_before + with_newlines(before).count("\n") + 1
        byte, encoding = f"0x{error.object[error.start]:02X}", error.encoding.upper()
        self.problem = Message("files.not_text", byte=byte, encoding=encoding)
        super().__init__(Message("files.on_line", line=self.line, problem=self.problem))


def decode_text(data: bytes, errors: str = "strict") -> str:
    """With `\\n` line ends and no byte order mark."""
    try:
        return with_newlines(data.decode(json.detect_encoding(data), errors))
    except UnicodeDecodeError as error:
        raise NotText(error) from None


def read_lines(path: Path) -> Iterator[str]:
    """As `decode_text`, for a file of any size."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    lines_read = 0
    with path.open(encoding=encoding) as file:
        try:
            for line in file:
                lines_read += 1
                yield line
        except UnicodeDecodeError as error:
            raise NotText(error, lines_read) from None


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def secret_value(text: str) -> str:
    """Less what an editor, `echo` or a paste adds. A key of several lines keeps its last end."""
    text = with_newlines(text)
    return text if "\n" in text.strip() else text.strip()
