"""Does again, in a restored database, what the journal says was done since its backup."""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import delete, select, update

from gardu.messages import Message
from gardu_server.billing import account_status
from gardu_server.core import bus
from gardu_server.core.errors import NotFound
from gardu_server.core.ids import hash_secret
from gardu_server.core.platform import Tx
from gardu_server.core.recovery import journal
from gardu_server.core.recovery.journal import Entry
from gardu_server.fleet import node_admin, outbound
from gardu_server.identity.permissions import SYSTEM, lock_org
from gardu_server.jobs.schedules import service as schedules
from gardu_server.ops import org_data
from gardu_server.ops.schema import table


def apply(tx: Tx, entries: Iterable[Entry]) -> None:
    """An entry about something that was made after the backup finds nothing to change."""
    tx.info[journal.IS_REPLAYING] = True
    for entry in sorted(entries, key=lambda entry: entry.id):
        if journal.add_from_store(tx, entry):
            _apply_one(tx, entry)
    tx.info[journal.IS_REPLAYING] = False
    tx.wake(bus.GATEWAYS)


def end_short_lived(tx: Tx) -> None:
    """Sessions, links and join tokens. Any may have been revoked, and each is easily made again."""
    keys = table("api_keys")
    sessions = update(keys).where(keys.c.user_id.is_not(None)).filter_by(revoked_at=None)
    tx.change(sessions.values(revoked_at=tx.now))
    tx.change(delete(table("links")))
    tx.change(delete(table("join_tokens")))


def _apply_one(tx: Tx, entry: Entry) -> None:
    def change(name: str, which: dict[str, object], **values: object) -> None:
        tx.change(update(table(name)).filter_by(**which).values(values))

    subject = entry.subject
    match entry.action:
        case "key.revoked":
            change("api_keys", {"id": subject, "revoked_at": None}, revoked_at=tx.now)
        case "member.removed":
            change("members", {"id": subject, "removed_at": None}, removed_at=tx.now)
            change("api_keys", {"member_id": subject, "revoked_at": None}, revoked_at=tx.now)
        case "member.role_changed":
            change("members", {"id": subject}, role=entry.role)
        case "admin.removed":
            change("users", {"id": subject}, is_admin=False)
        case "user.password_set" | "user.totp_on":
            # The new password or second factor is lost, and the old password is no longer enough.
            change("credentials", {"user_id": subject}, password_hash=None)
        case "user.totp_off":
            change("credentials", {"user_id": subject}, sealed_totp=None, recovery_hashes=[])
        case "recovery_code.used":
            user_id, _, used = subject.partition("/")
            hashes = select(table("credentials").c.recovery_hashes).filter_by(user_id=user_id)
            left = [code for code in tx.scalar(hashes) or () if code != used]
            change("credentials", {"user_id": user_id}, recovery_hashes=left)
        case "node.joined":
            change("nodes", {"id": subject}, credential_hash=None, connection_id=None)
        case "node.revoked" | "node.removed":
            _revoke_node(tx, subject)
        case "secret.set" | "secret.deleted":
            _delete_secret(tx, *subject.split("/"))
        case "webhook.set" | "webhook.rotated":  # Its address or its secret is out of date.
            change("webhooks", {"id": subject}, is_enabled=False)
            waiting: dict[str, object] = {"webhook_id": subject, "state": "pending"}
            change("deliveries", waiting, state="failed", next_try_at=None)
        case "webhook.deleted":
            tx.change(delete(table("deliveries")).filter_by(webhook_id=subject))
            tx.change(delete(table("webhooks")).filter_by(id=subject))
        case "org.suspended":
            with suppress(NotFound):
                note = Message("billing.suspended_before_restore")
                account_status.set_suspension(tx, SYSTEM, subject, note)
        case "org.resumed":
            with suppress(NotFound):
                account_status.set_suspension(tx, SYSTEM, subject, None)
        case "outbound.turned_off" | "outbound.turned_on":
            with suppress(NotFound):
                settings = outbound.settings_of(tx, lock_org(tx, subject))
                is_on = {"outbound_enabled": entry.action == "outbound.turned_on"}
                outbound.store(tx, subject, settings.model_copy(update=is_on))
        case "schedule.replaced" | "schedule.paused" | "schedule.resumed" | "schedule.deleted":
            schedules.replay(tx, entry.action, subject)
        case "org.erased":
            with suppress(NotFound):
                org_data.erase_again(tx, subject)


def _revoke_node(tx: Tx, node_id: str) -> None:
    nodes = table("nodes").c
    present = select(nodes.name, nodes.state).filter_by(id=node_id).where(nodes.state != "removed")
    for name, state in tx.execute(present).all():
        if state == "standby":
            node_admin.cordon(tx, SYSTEM, name)
        else:
            node_admin.remove(tx, SYSTEM, name, even_if_busy=True)


def _delete_secret(tx: Tx, org_id: str, name_hash: str) -> None:
    secrets = table("secrets")
    for name in tx.scalars(select(secrets.c.name).filter_by(org_id=org_id)).all():
        if hash_secret(name) == name_hash:
            tx.change(delete(secrets).filter_by(org_id=org_id, name=name))
