"""The address of a server, as a person gives it, and how to trust it."""

import os
import ssl

import httpx2

from gardu.errors import InputError
from gardu.messages import Message


def checked_url(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InputError(Message("spec.not_a_url", url=url))
    return url


def tls_context(url: str) -> ssl.SSLContext:
    """Loading the certificates takes longer than a request, and plain HTTP needs none."""
    if not url.lower().startswith("https"):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    import certifi  # Its list serves a machine that has none of its own.

    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if folder and not file:
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=file or certifi.where())
