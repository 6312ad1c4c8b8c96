"""Answers in the language that `Accept-Language` asks for."""

from dataclasses import dataclass
from functools import lru_cache

from babel import negotiate_locale
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from werkzeug.http import parse_accept_header

from gardu.messages import Language
from gardu_server.core.translation import current_language

# Logs and files are the customer's own, and the dashboard's pages follow the viewer's choice.
_TRANSLATED_TYPES = "application/json", "application/problem+json"


@lru_cache(256)
def negotiate(accept_language: str, default: Language = "en") -> Language:
    # Werkzeug's `best_match` would take `en;q=0.5` over `id-ID`, as the more exact match.
    best_first = [tag.lower() for tag, quality in parse_accept_header(accept_language) if quality]
    found = negotiate_locale(best_first, ["en", "id"], "-", {}) or default
    return "id" if found == "id" else "en"


@dataclass
class LanguageMiddleware:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        language = negotiate(Headers(scope=scope).get("accept-language", ""))

        async def send_labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if headers.get("content-type", "").startswith(_TRANSLATED_TYPES):
                    headers["Content-Language"] = language
                    headers.add_vary_header("Accept-Language")
            await send(message)

        # The dashboard calls the API from inside its own request, which has its own language.
        before = current_language.set(language)
        try:
            return await self.app(scope, receive, send_labelled)
        finally:
            current_language.reset(before)
