"""Who counts as a member, coming back after a removal or a lockout, and mail that must wait."""

import re
import threading
from datetime import timedelta

import pytest
from alembic import command
from sqlalchemy import text

from gardu_server.core.platform import Platform
from gardu_server.core.settings import Settings
from gardu_server.identity import accounts
from gardu_server.identity.login import links, passwords
from gardu_server.ops.schema import alembic_config
from tests.support.dashboard import PASSWORD, Browser, add_person, give_address, printed_links
from tests.support.processes import eventually
from tests.support.smtp import Inbox

EMAIL = "baru@example.com"


def invite(customer, role="owner", email=EMAIL):
    customer.http.post("/v1/invitations", json={"email": email, "role": role}).raise_for_status()
    return next(member for member in customer.client.members() if member.email == email)


def invoices_go_to(customer):
    return customer.world.read(accounts.emails_of, customer.org_id, ["owner", "billing"], None)


def test_an_invitation_counts_for_nothing_until_it_is_accepted(world, capfd):
    customer = world.customer()
    invited, own = invite(customer), f"/v1/members/{customer.caller.member_id}"
    key = {"name": "ci", "member_id": invited.id}
    assert (invited.is_invited, invoices_go_to(customer)) == (True, [])
    assert customer.http.put(f"{own}/role", json={"role": "member"}).status_code == 409
    assert customer.http.delete(own).status_code == 409
    assert customer.http.post("/v1/keys", json=key).status_code == 409

    Browser(world).send(printed_links(capfd)[0], "accept", name="Baru", password=PASSWORD)
    assert invoices_go_to(customer) == [EMAIL]
    assert customer.http.post("/v1/keys", json=key).status_code == 201
    assert customer.http.delete(own).status_code == 200


def test_an_added_owner_keeps_their_mail_and_counts_once_they_have_a_key(world):
    customer = world.customer()
    invite(customer, email="earlier@example.com")
    added = customer.client.add_member("Added", "owner", email=EMAIL)
    assert (invite(customer).is_invited, invoices_go_to(customer)) == (False, [EMAIL])
    own = f"/v1/members/{customer.caller.member_id}"
    customer.client.create_key("models", member_id=added.id, requests_per_minute=1)
    assert customer.http.delete(own).status_code == 409
    customer.client.create_key("laptop", member_id=added.id)
    assert customer.http.delete(own).status_code == 200
    replaced = world.admin.post(f"/v1/admin/orgs/{customer.org_id}/keys", json={"name": "lost"})
    assert replaced.json()["member_id"] == added.id


def test_an_organisation_left_to_an_invitation_can_be_given_an_owner(world):
    customer = world.customer()
    invited = invite(customer)
    demotion = text("UPDATE members SET role = 'member' WHERE email IS NULL")
    world.write(lambda tx: tx.execute(demotion))
    key = world.admin.post(f"/v1/admin/orgs/{customer.org_id}/keys", json={"name": "lost"}).json()
    me = world.http(key["api_key"]).get("/v1/me").json()
    assert (me["role"], me["member_id"] == invited.id) == ("owner", False)


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_the_first_releases_invitations_are_told_from_its_added_members(
    database, tmp_path, request
):
    url = request.getfixturevalue("postgres").new_database() if database == "postgresql" else None
    platform = Platform(Settings(data_dir=tmp_path, database_url=url))
    then, later = "2027-01-15 03:00:00.000000", "2027-01-15 04:00:00.000000"
    invited_at = {"invited": then, "with_key": then, "added_first": later, "added": None}
    rows = [f"orgs (id, name, created_at) VALUES ('org', 'PT', '{then}')"]
    for name, at in invited_at.items():
        rows.append(
            "members (id, org_id, name, email, role, created_at) "
            f"VALUES ('{name}', 'org', '', '{name}', 'owner', '{then}')"
        )
        if at:
            rows.append(
                "audit_log (id, at, actor, action, org_id, subject, details) "
                f"VALUES ('{name}', '{at}', '', 'invitation.sent', 'org', '{name}', '{{}}')"
            )
    rows.append(
        "api_keys (id, org_id, member_id, name, prefix, secret_hash, created_at) "
        f"VALUES ('key', 'org', 'with_key', '', '', '', '{then}')"
    )
    request.addfinalizer(platform.close)
    with platform.write() as tx:
        command.upgrade(alembic_config(tx.connection()), "0001")
        for row in rows:
            tx.execute(text(f"INSERT INTO {row}"))
        command.upgrade(alembic_config(tx.connection()), "head")
        readers = accounts.emails_of(tx, "org", ["owner"], None)
    assert sorted(readers) == ["added", "added_first", "with_key"]


@pytest.mark.parametrize("door", ["/sign-up", "/forgot"])
def test_a_removed_colleague_signs_up_again(new_world, capfd, door):
    world = give_address(new_world(sign_up=True))
    customer = world.customer(name="PT Lama")
    add_person(world, customer, "member", EMAIL)
    customer.client.remove_member(next(m.id for m in customer.client.members() if m.email))
    browser = Browser(world)
    browser.send(door, "link", email=EMAIL)
    [link] = printed_links(capfd)
    home = browser.send(link, "accept", name="Nama Baru", org_name="PT Baru", password=PASSWORD)
    assert [word in home.text for word in ("Nama Baru", "PT Baru", "PT Lama")] == [
        True,
        True,
        False,
    ]
    assert Browser(world).sign_in(EMAIL).path == "/"


def test_a_reset_ends_a_lockout_at_every_address(world, capfd, monkeypatch):
    add_person(world, world.customer(), "owner", EMAIL, passwords.hashed(PASSWORD, None))
    monkeypatch.setattr(passwords, "matches", lambda stored, typed: typed == PASSWORD)

    def sign_in(address, password):
        browser.http.headers["X-Forwarded-For"] = f"192.0.2.{address}"
        return browser.send(form, "password", email=EMAIL, password=password).status

    browser = Browser(world)
    form = browser.get("/sign-in")
    assert {sign_in(guess // 5, "a wrong guess") for guess in range(50)} == {401}
    assert [sign_in(address, PASSWORD) for address in (0, 99)] == [429, 429]
    owner = Browser(world)
    owner.send("/forgot", "link", email=EMAIL)
    owner.send(printed_links(capfd)[0], "accept", password=PASSWORD)
    assert sign_in(0, PASSWORD) == 200


def test_mail_waits_for_the_server_and_its_links_work_from_then_on(new_world):
    inbox = Inbox()
    world = give_address(new_world(sign_up=True, **inbox.settings))
    customer = world.customer()
    add_person(world, customer, "owner", "reset@example.com")
    for _ in range(2):
        invite(customer)
    customer.client.remove_member(invite(customer, email="typo@example.com").id)
    world.admin.post("/v1/admin/invitations", json={"email": "admin@example.com"})
    Browser(world).send("/forgot", "link", email="reset@example.com")
    Browser(world).send("/sign-up", "link", email="new@example.com")
    for thread in threading.enumerate():
        if thread.name == links.FIRST_TRY_THREAD:
            thread.join()

    with inbox.open():
        world.now += timedelta(days=1)
        world.write(links.delete_expired)
        links.send_due(world.platform)
        eventually(lambda: len(inbox) == 4, "the emails")
        world.now += timedelta(minutes=59)
        links.send_due(world.platform)
    assert sorted(inbox.readers) == [f"{n}@example.com" for n in ("admin", "baru", "new", "reset")]
    stored = world.read(lambda tx: str(tx.execute(text("SELECT * FROM links")).all()))
    for message in inbox:
        [token] = re.findall(r"/link/(\w+)", message.get_content())
        assert token not in stored
        typed = {"name": "Baru", "org_name": "PT Baru", "password": PASSWORD}
        assert Browser(world).send(f"/link/{token}", "accept", typed).path in ("/", "/admin")


def test_an_address_that_no_email_can_reach_is_refused(world):
    answer = world.customer().http.post("/v1/invitations", json={"email": "a@.example.com"})
    assert (answer.status_code, answer.json()["errors"][0]["field"]) == (422, "email")
