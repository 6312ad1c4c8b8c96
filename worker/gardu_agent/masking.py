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
        stretches = self._stretches(data)
        cut = next((start for start, end in stretches if start < cut < end), cut)
        self._held = data[cut:]
        return _masked(data[:cut], [stretch for stretch in stretches if stretch[0] < cut])

    def flush(self) -> bytes:
        data, self._held = self._held, b""
        return self.whole(data)

    def whole(self, data: bytes) -> bytes:
        return _masked(data, self._stretches(data))

    def _stretches(self, data: bytes) -> list[tuple[int, int]]:
        """Secrets that overlap make one stretch, so that no piece of either shows."""
        found = []
        for secret in self._secrets:
            start = data.find(secret)
            while start >= 0:
                found.append((start, start + len(secret)))
                start = data.find(secret, start + len(secret))
        merged: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged


def _unfinished_from(data: bytes, secret: bytes) -> int:
    start = max(data.rfind(b"\n") + 1, len(data) - len(secret) + 1)  # No secret spans lines.
    while (start := data.find(secret[:1], start)) >= 0:
        if secret.startswith(data[start:]):
            return start
        start += 1
    return len(data)


def _masked(data: bytes, stretches: list[tuple[int, int]]) -> bytes:
    edges = [0, *(edge for stretch in stretches for edge in stretch), len(data)]
    return _MASK.join(data[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
