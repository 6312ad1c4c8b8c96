"""The supervisor's log file, in which secrets are masked."""

import os

_MASK = b"***"


class Log:
    """Writes output up to a limit, then keeps only its tail, to be written at the end."""

    def __init__(
        self, path: str, prefix: bytes, limit_bytes: int, tail_bytes: int, masks: list[bytes]
    ) -> None:
        self._masker = Masker(masks)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._prefix = prefix
        self._room_bytes = limit_bytes
        self._tail_bytes = tail_bytes
        self._tail: bytes | None = None
        self._dropped_bytes = 0
        self._last_byte = b"\n"

    def write(self, data: bytes) -> None:
        self._write(self._masker.feed(data))

    def _write(self, data: bytes) -> None:
        if not data:
            return
        data = self._prefixed(data)
        if self._tail is None:
            if len(data) <= self._room_bytes:
                self._room_bytes -= len(data)
                self._append(data)
                return
            cut = data.find(b"\n", max(0, self._room_bytes - 1), self._room_bytes + 4096) + 1
            head = data[:cut] if cut else data[: self._room_bytes] + b"\n"
            self._append(
                head + self._noted("The log limit is reached. The last lines follow at the end.")
            )
            self._tail, data = b"", data[cut or self._room_bytes :]
        self._tail += data
        self._dropped_bytes += max(0, len(self._tail) - self._tail_bytes)
        self._tail = self._tail[-self._tail_bytes :]

    def note(self, text: str) -> None:
        self._end_line()
        self._write(self._masker.whole(f"[gardu] {text}\n".encode(errors="replace")))

    def close(self) -> None:
        self._write(self._masker.flush())
        self._end_line()
        if self._tail is None:
            return
        if self._dropped_bytes:
            cut = self._tail.find(b"\n", 0, -1) + 1
            self._append(self._noted(f"{self._dropped_bytes + cut} bytes were left out here."))
            self._tail = self._tail[cut:]
        self._append(self._tail)

    def _end_line(self) -> None:
        if self._last_byte != b"\n":
            self._write(b"\n")

    def _noted(self, text: str) -> bytes:
        return self._prefix + f"[gardu] {text}\n".encode()

    def _prefixed(self, data: bytes) -> bytes:
        last_byte, self._last_byte = self._last_byte, data[-1:]
        if not self._prefix:
            return data
        starts_line = last_byte == b"\n" or (last_byte == b"\r" and data[:1] != b"\n")
        return self._prefix * starts_line + self._prefix.join(data.splitlines(keepends=True))

    def _append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file, data) :]


class Masker:
    def __init__(self, secrets: list[bytes]) -> None:
        self._secrets = secrets
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What is safe to show. An ending that may be the start of a secret is held back."""
        if not self._secrets:
            return data
        data = self._held + data
        cut = min(_unfinished_from(data, secret) for secret in self._secrets)
        found = self._places(data)
        cut = next((start for start, end in found if start < cut < end), cut)
        self._held = data[cut:]
        return _masked(data[:cut], [place for place in found if place[0] < cut])

    def flush(self) -> bytes:
        data, self._held = self._held, b""
        return self.whole(data)

    def whole(self, data: bytes) -> bytes:
        return _masked(data, self._places(data))

    def _places(self, data: bytes) -> list[tuple[int, int]]:
        found = []
        for secret in self._secrets:
            start = data.find(secret)
            while start >= 0:
                found.append((start, start + len(secret)))
                start = data.find(secret, start + len(secret))
        return sorted(found)


def _unfinished_from(data: bytes, secret: bytes) -> int:
    start = max(data.rfind(b"\n") + 1, len(data) - len(secret) + 1)  # No secret spans lines.
    while (start := data.find(secret[:1], start)) >= 0:
        if secret.startswith(data[start:]):
            return start
        start += 1
    return len(data)


def _masked(data: bytes, places: list[tuple[int, int]]) -> bytes:
    """Secrets that overlap get one mask, so that no piece of either shows."""
    shown, done = [], 0
    for start, end in places:
        if start >= done:
            shown.append(data[done:start])
        done = max(done, end)
    return _MASK.join([*shown, data[done:]])
