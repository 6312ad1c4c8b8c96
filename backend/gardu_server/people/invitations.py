"""Inviting a member or an admin. The link goes only to their address, which proves it theirs."""

from typing import NamedTuple

from gardu.models import Invitation, Language
from gardu_server.accounts import service as accounts
from gardu_server.accounts import users
from gardu_server.accounts.access import Caller
from gardu_server.audit import service as audit
from gardu_server.core.platform import Platform, Tx
from gardu_server.people import letters, links, throttle
from gardu_server.people.links import Grant, Purpose


class Unsent(NamedTuple):
    invitation: Invitation
    purpose: Purpose
    token: str
    place: str

    def send(self, platform: Platform, language: Language) -> None:
        letters.send(
            platform, self.purpose, self.token, self.invitation.email, self.place, language
        )


def write(
    tx: Tx, caller: Caller, org_id: str | None, email: str, name: str | None, role: str
) -> Unsent:
    """With no organisation, for a platform admin. The caller has been checked."""
    letters.public_url(tx.settings)
    grant, place = Grant(Purpose.ADMIN_INVITATION, email), tx.settings.seller_name
    if org_id:
        member = accounts.member_to_invite(tx, caller, org_id, email, name, role)
        grant = Grant(Purpose.INVITATION, email, None, member.id, org_id)
        place = accounts.org_name(tx, org_id)
    throttle.take(tx, throttle.MAIL_FROM, caller.org_id or "admin")
    throttle.take(tx, throttle.MAIL_TO, f"{org_id} {email}")
    audit.record(tx, caller.actor, "invitation.sent", org_id, grant.member_id or "admin")
    purpose = Purpose(grant.purpose)
    invitation = Invitation(email=email, expires_at=tx.now + links.LIFETIMES[purpose])
    return Unsent(invitation, purpose, links.issue(tx, grant), place)


def accept(tx: Tx, person: users.Person, grant: Grant) -> str | None:
    """Returns the organisation that was joined."""
    if grant.member_id:
        return users.join(tx, person, grant.member_id)
    users.set_admin(tx, person.id, person.id, is_admin=True)
    return None


def of_admins(tx: Tx, caller: Caller) -> list[Invitation]:
    """Those that can still be accepted."""
    caller.require_admin()
    return list(map(Invitation.model_validate, links.open_ones(tx, Purpose.ADMIN_INVITATION)))


def withdraw_admins(tx: Tx, caller: Caller, email: str | None) -> None:
    caller.require_admin()
    if links.withdraw(tx, purpose=Purpose.ADMIN_INVITATION, email=email):
        audit.record(tx, caller.actor, "invitation.withdrawn", None, "admin")
