"""Hides secrets in a stream of output. The supervisor imports this, so it imports nothing."""

_MASK = b"***"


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
