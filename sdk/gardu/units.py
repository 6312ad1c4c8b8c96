"""Durations and sizes as people read them."""


def format_seconds(seconds: int) -> str:
    """Return `1h30m` for 5400."""
    text = ""
    for unit, unit_seconds in ("d", 86400), ("h", 3600), ("m", 60), ("s", 1):
        count, seconds = divmod(seconds, unit_seconds)
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def format_bytes(size_bytes: int) -> str:
    """Return `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{round(size_bytes / 2**power, 1):g} {unit}"
    return f"{size_bytes} bytes"


def format_mib(size_mib: int) -> str:
    """Exactly, so that it can be read back: `16GiB` or `1536MiB`."""
    return f"{size_mib}MiB" if size_mib % 1024 else f"{size_mib // 1024}GiB"
