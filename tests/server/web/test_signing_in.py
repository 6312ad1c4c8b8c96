"""Passwords, codes, emailed links and sessions."""

import re
from datetime import timedelta

import pyotp
import pytest
from sqlalchemy import text

from gardu_server.identity.login import passwords
from tests.support.dashboard import (
    PASSWORD,
    Browser,
    add_person,
    give_address,
    operators_link,
    printed_links,
    signed_in,
)
from tests.support.recovery import on_sqlite

EMAIL = "owner@example.com"


@pytest.fixture
def password_hash():
    return passwords.hashed(PASSWORD, None)


@pytest.fixture
def customer(world, password_hash):
    add_person(world, made := world.customer(), "owner", EMAIL, password_hash)
    return made


@pytest.fixture
def browser(world, customer):
    made = Browser(world)
    assert made.sign_in(" Owner@Example.com").path == "/"
    return made


def test_a_session_begins_and_ends(world, customer, password_hash):
    browser = Browser(world)
    page = browser.send("/billing/usage?by=job", "password", email=EMAIL, password=PASSWORD)
    assert page.answer.url.raw_path == b"/billing/usage?by=job"
    assert password_hash.startswith("$argon2id$")
    for cookie in page.answer.history[0].headers.get_list("Set-Cookie"):
        assert ("HttpOnly" in cookie, "SameSite=lax" in cookie) == (True, True)
    assert [key["name"] for key in customer.http.get("/v1/keys").json()["items"]] == ["first key"]
    stolen = world.http(browser.http.cookies["gardu_session"])
    assert browser.send("/", "sign_out").path == "/sign-in"
    assert stolen.get("/v1/wallet").status_code == 401
    browser.sign_in(EMAIL)
    world.now += timedelta(days=7)
    assert (browser.get("/").path, browser.http.get("/ui/v1/wallet").status_code) == (
        "/sign-in",
        401,
    )


def test_behind_https_cookies_are_secure(new_world):
    cookie = (
        new_world(public_url="https://gardu.example.com/")
        .http(None)
        .get("/sign-in")
        .headers["Set-Cookie"]
    )
    assert (cookie.startswith("__Host-"), "Secure" in cookie) == (True, True)


def test_guessing_is_slowed_alike_for_every_address(world, customer):
    browser = Browser(world)
    for email in EMAIL, "nobody@example.com":
        tries = [browser.sign_in(email, "a wrong guess") for _ in range(5)]
        assert {(page.status, "email or the password is wrong" in page.text) for page in tries} == {
            (401, True)
        }
        assert (tries[0].form("password")["email"], tries[0].form("password")["password"]) == (
            email,
            "",
        )
        assert "Try again in 15 min." in browser.sign_in(email).text
    world.now += timedelta(minutes=15)
    assert browser.sign_in(EMAIL).path == "/"


def test_an_invitation_works_once_and_a_removal_at_once(world, browser, customer, capfd):
    for _ in range(2):
        browser.send("/members", "invite", email="Baru@example.com", role="viewer")
    earlier, link = printed_links(capfd)
    stored = world.read(lambda tx: str(tx.execute(text("SELECT * FROM links")).all()))
    assert ("baru@example.com" in stored, link[6:] in stored) == (True, False)
    guest = Browser(world)
    assert (guest.get(earlier).status, guest.get(link).status) == (409, 200)
    weak = guest.send(link, "accept", name="Baru", password="short")
    assert (weak.status, weak.form("accept")["name"]) == (422, "Baru")
    assert guest.send(weak, "accept", password=PASSWORD).path == "/"
    assert (guest.get(link).status, guest.get("/new-job").status) == (409, 403)
    member = next(member for member in customer.client.members() if member.name == "Baru")
    customer.client.set_role(member.id, "member")
    assert guest.get("/new-job").status == 200
    customer.client.remove_member(member.id)
    assert guest.get("/").path == "/sign-in"
    assert "You belong to no organisation" in guest.sign_in("baru@example.com").text


@on_sqlite
def test_a_second_organisation_keeps_the_password_and_has_its_own_forms(world, browser, capfd):
    other = world.customer(777, "Lain")
    other.http.post("/v1/invitations", json={"email": EMAIL, "role": "owner"}).raise_for_status()
    stale = browser.get("/projects")
    first_id = browser.http.get("/ui/v1/me").json()["org_id"]
    assert (
        "Rp777" in browser.send(printed_links(capfd)[0], "accept", password="another long one").text
    )
    assert browser.send(stale, "new", name="riset").status == 403
    assert "Rp10.000.000" in browser.send("/", "organisation", org_id=first_id).text
    assert "Rp10.000.000" in browser.send("/", "organisation", org_id=world.customer(5).org_id).text
    assert Browser(world).sign_in(EMAIL).path == "/"


@on_sqlite
def test_a_reset_expires_and_signs_other_browsers_out(world, browser, capfd):
    stranger = Browser(world)
    stranger.http.headers["Host"] = "evil.example.com"
    said = [
        stranger.send("/forgot", "link", email=e).text.replace(e, "")
        for e in (EMAIL, "x@example.com")
    ]
    assert said[0] == said[1]
    [late] = printed_links(capfd, world.url)
    world.now += timedelta(hours=1)
    assert Browser(world).get(late).status == 409
    stranger.send("/forgot", "link", email=EMAIL)
    assert (
        Browser(world).send(printed_links(capfd)[0], "accept", password="teh manis dingin").path
        == "/"
    )
    assert browser.get("/").path == "/sign-in"
    assert (browser.sign_in(EMAIL).status, browser.sign_in(EMAIL, "teh manis dingin").path) == (
        401,
        "/",
    )
    wrong = browser.send(
        "/account", "password", current_password=PASSWORD, password="a third password"
    )
    assert wrong.status == 422
    assert (
        browser.send(wrong, "password", current_password="teh manis dingin", password=PASSWORD).path
        == "/account"
    )


def test_the_second_factor(world, browser, capfd):
    page = browser.get("/account")
    app = pyotp.TOTP(page.form("totp_on")["_seed"])
    assert browser.send(page, "totp_on", code=app.at(world.now), current_password="x").status == 422
    done = browser.send(page, "totp_on", code=app.at(world.now), current_password=PASSWORD)
    recovery = re.findall(r"(?:[0-9a-f]{4}-){3}[0-9a-f]{4}", done.text)

    def enter(code):
        other = Browser(world)
        asked = other.sign_in(EMAIL)
        assert (asked.path, other.get("/").path) == ("/sign-in/code", "/sign-in")
        return other.send(asked, "code", code=code).status

    assert enter(app.at(world.now)) == 422  # It was used to turn it on.
    world.now += timedelta(seconds=30)
    code = app.at(world.now)
    assert [enter(f"{code[:3]} {code[3:]}"), enter(recovery[0].upper()), enter(recovery[0])] == [
        200,
        200,
        422,
    ]
    (other := Browser(world)).send("/forgot", "link", email=EMAIL)
    asked = other.send(printed_links(capfd)[0], "accept", password=PASSWORD)
    assert [other.send(asked, "code", code="000000").status for _ in range(4)] == [422] * 3 + [429]
    assert other.get(f"/link/{other.http.cookies['gardu_second_factor']}").path != "/"
    assert other.send(f"/link/{other.http.cookies['gardu_second_factor']}", "accept").status == 409


@on_sqlite
def test_sign_up_is_closed_unless_opened(world, new_world, capfd):
    closed = Browser(world)
    assert "Sign-up is closed" in closed.get("/sign-up").text
    form = closed.get("/forgot").form("link") | {"email": EMAIL}
    assert closed.http.post("/sign-up", data=form).status_code == 403
    browser = Browser(give_address(new_world(sign_up=True)))
    browser.send("/sign-up", "link", email=EMAIL)
    home = browser.send(
        printed_links(capfd)[0], "accept", name="Baru", org_name="PT Baru", password=PASSWORD
    )
    assert ("PT Baru" in home.text, "Three steps" in home.text) == (True, True)
    assert browser.get("/admin").status == 403


def test_admins_are_invited_and_removed(world, capfd):
    link = operators_link(world)
    operator = signed_in(world, link)
    assert Browser(world).get(link).status == 409
    operator.send("/admin/access", "invite", email="admin@example.com")
    second = Browser(world)
    assert (
        second.send(printed_links(capfd)[0], "accept", name="Admin", password=PASSWORD).path
        == "/admin"
    )
    assert second.get("/jobs").status == 403
    operator.send("/admin/access", "DELETE /v1/admin/admins/")
    assert second.get("/admin").path == "/sign-in"
    assert second.sign_in("admin@example.com").status == 403


@on_sqlite
def test_an_admins_invitation_can_be_withdrawn_and_ends_with_a_removal(world, customer, capfd):
    operator = signed_in(world, operators_link(world))
    page = operator.send("/admin/access", "invite", email="typo@example.com")
    [link] = printed_links(capfd)
    assert "typo@example.com" in page.text
    assert "typo@example.com" not in operator.send(page, "withdraw").text
    assert Browser(world).get(link).status == 409

    operator.send("/admin/access", "invite", email=EMAIL)
    Browser(world).send(printed_links(capfd)[0], "accept")
    operator.send("/admin/access", "invite", email=EMAIL)
    operator.send("/admin/access", "DELETE /v1/admin/admins/")
    assert Browser(world).get(printed_links(capfd)[0]).status == 409


def test_a_new_name_reaches_the_organisation(browser, customer):
    browser.send("/account", "name", name="Nama Baru")
    assert [m.name for m in customer.client.members() if m.email == EMAIL] == ["Nama Baru"]
