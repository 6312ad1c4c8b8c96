"""Ids and secrets."""

import hashlib
import secrets
import threading
import time

_lock = threading.Lock()
_last_microseconds = 0


def new_id(prefix: str) -> str:
    """An id that sorts by creation, so lists page on the primary key."""
    global _last_microseconds
    with _lock:
        _last_microseconds = max(_last_microseconds + 1, time.time_ns() // 1000)
        return f"{prefix}_{_last_microseconds:014x}{secrets.token_hex(5)}"


def new_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def hash_secret(secret: str) -> str:
    # A secret is 192 random bits, so a slow password hash would add only latency.
    return hashlib.sha256(secret.encode()).hexdigest()
