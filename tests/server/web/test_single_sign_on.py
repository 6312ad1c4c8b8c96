"""Against a real OpenID provider, in a process of its own."""

import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.dashboard import Browser, Page, give_address, printed_links
from tests.support.identity_provider import CLIENT_ID, CLIENT_SECRET
from tests.support.processes import ROOT, Service, free_port
from tests.support.recovery import on_sqlite


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("provider"), free_port()
    # A loopback address may be called back on any port.
    arguments = folder, port, "http://127.0.0.1/sso/callback"
    command = [sys.executable, "-m", "tests.support.identity_provider", *map(str, arguments)]
    service, url = Service(command, folder / "log", cwd=ROOT), f"http://127.0.0.1:{port}"

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/o/.well-known/jwks.json").is_success

    try:
        service.until(answers, "the provider")
        yield url
    finally:
        service.stop()


@pytest.fixture
def new_site(new_world, provider):
    client = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
    settings = {"oidc_issuer": f"{provider}/o", "start": datetime.now(UTC)} | client
    return lambda **more: give_address(new_world(**settings | more))


def known_as(world, provider, name):
    browser = Browser(world)
    browser.http.get(f"{provider}/login", params={"as": name})
    return browser


def callback_of(browser):
    url = "/sso"
    for _ in range(2):
        url = browser.http.get(url, follow_redirects=False).headers["Location"]
    return httpx.URL(url)


@on_sqlite
def test_an_invited_person_gets_in_and_nobody_else(new_site, provider, capfd):
    world = new_site()
    customer = world.customer(name="PT Contoh")
    for name in "invited", "unverified":
        customer.http.post("/v1/invitations", json={"email": f"{name}@example.com"})
    assert "/sso" in Browser(world).get("/sign-in").links
    for _ in range(2):
        home = known_as(world, provider, "invited").get("/sso")
        assert (home.path, "PT Contoh" in home.text) == ("/", True)
    assert "has not verified" in known_as(world, provider, "unverified").get("/sso").text
    assert "belong to no organisation" in known_as(world, provider, "stranger").get("/sso").text
    printed_links(capfd)
    Browser(world).send("/forgot", "link", email="invited@example.com")
    assert printed_links(capfd) == []


@on_sqlite
def test_an_answer_is_good_only_in_its_browser_once_and_in_time(new_site, provider):
    world = new_site(sign_up=True)
    first, second = (known_as(world, provider, name) for name in ("first", "second"))
    theirs, own = callback_of(first), callback_of(second)
    swapped = own.copy_set_param("code", theirs.params["code"])
    for url in theirs, swapped, own.copy_remove_param("code"):
        assert second.http.get(url).status_code == 401
    assert "Three steps" in Page(second.http.get(own)).text
    assert second.http.get(own).status_code == 401
    world.now += timedelta(days=2)
    assert first.get("/sso").status == 401


def test_a_wrong_secret_or_issuer_lets_nobody_in(new_site, provider):
    assert known_as(new_site(oidc_client_secret="x"), provider, "a").get("/sso").status == 401
    assert known_as(new_site(oidc_issuer=provider), provider, "a").get("/sso").status == 503


@on_sqlite
def test_another_invitation_needs_its_link_and_the_provider(new_site, provider, capfd):
    world = new_site()
    own, other, third = (world.customer(name=f"PT {n}") for n in ("Sendiri", "Lain", "Ketiga"))
    own.http.post("/v1/invitations", json={"email": "invited@example.com"})
    known_as(world, provider, "invited").get("/sso")
    printed_links(capfd)
    for customer in third, other:
        customer.http.post("/v1/invitations", json={"email": "invited@example.com"})
        [link] = printed_links(capfd)
    home = known_as(world, provider, "invited").get("/sso")
    assert ("PT Sendiri" in home.text, "PT Lain" in home.text) == (True, False)

    mailbox = Browser(world)
    form = mailbox.get("/forgot").form("link") | {"_form": "accept"}
    assert (mailbox.http.post(link, data=form).status_code, mailbox.get("/").path) == (
        403,
        "/sign-in",
    )
    person = known_as(world, provider, "invited")
    home = person.get(next(to for to in person.get(link).links if to.startswith("/sso")))
    assert (home.path, home.form("organisation")["org_id"]) == ("/", other.org_id)
    assert "PT Ketiga" not in home.text


def test_it_leads_to_the_page_that_was_asked_for(new_site, provider):
    browser = known_as(new_site(sign_up=True), provider, "first")
    [button] = (to for to in browser.get("/billing/usage?by=job").links if to.startswith("/sso"))
    assert browser.get(button).answer.url.raw_path == b"/billing/usage?by=job"
    assert browser.get("/sso?next=//example.com").path == "/"
