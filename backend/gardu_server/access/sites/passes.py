"""A ticket from the dashboard, and the pass that a browser gets for it at one site.

Both stand for a sign-in by its hash, so they end with it, and are no key to anything else.
"""

import base64
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from gardu.messages import Message
from gardu_server.core import origins, vault
from gardu_server.core.errors import Conflict, Unauthenticated
from gardu_server.core.ids import hash_secret, new_secret
from gardu_server.core.platform import Platform, Tx
from gardu_server.core.settings import Settings
from gardu_server.identity.login import flashes

ENTRY_PATH = "/.gardu/enter"
_TICKET_LIFETIME = timedelta(minutes=1)


class Entry(NamedTuple):
    site_pass: str
    path: str  # Where the browser was going.


def ticket_url(tx: Tx, session_secret: str, site_id: str, path: str) -> str:
    """The caller has checked that this sign-in may open the site."""
    origin = origins.origin_of(tx.settings, site_id)
    if origin is None:
        raise Conflict(Message("access.no_app_domain"), code="no_app_domain")
    ticket = new_secret("ticket")
    facts = {"key_hash": hash_secret(session_secret), "path": path}
    flashes.keep(tx, ticket, site_id, facts | {"ends_at": tx.now + _TICKET_LIFETIME})
    return f"{origin}{ENTRY_PATH}?ticket={ticket}"


def redeem(platform: Platform, site_id: str, ticket: str) -> Entry:
    facts = flashes.take(platform, ticket, site_id)
    if facts is None or datetime.fromisoformat(facts["ends_at"]) < platform.clock():
        raise Unauthenticated(Message("access.ticket_spent"), code="ticket_spent")
    sealed = vault.seal(platform.settings, _owner(site_id), {"key_hash": facts["key_hash"]})
    return Entry(base64.b16encode(sealed).decode(), facts["path"])


def key_hash_in(settings: Settings, site_id: str, site_pass: str) -> str | None:
    """None for a pass that is made up, or is another site's."""
    with suppress(ValueError, vault.Locked):
        return vault.unseal(settings, _owner(site_id), base64.b16decode(site_pass))["key_hash"]
    return None


def _owner(site_id: str) -> str:
    return f"pass to {site_id}"
