"""What is shown once is not shown by a reload, nor by a form that is sent again."""

import re

import pyotp
from sqlalchemy import text

from tests.support.dashboard import Browser, Page, operators_link, printed_links, signed_in
from tests.support.recovery import on_sqlite

SECRET = r"(?:gardu|join)_[0-9a-f]{48}|whsec_\S+"


def reloaded(browser, page):
    return Page(browser.http.send(page.answer.request))


@on_sqlite
def test_each_secret_is_shown_once(world):
    customer = world.customer()
    browser = signed_in(world, operators_link(world, customer))
    hook = customer.client.webhooks.create("https://example.com/a")
    for path, form, fields in (
        ("/keys", "new", {"name": "laptop"}),
        ("/webhooks", "new", {"url": "https://example.com/b"}),
        (f"/webhooks/{hook.id}", "/rotate", {}),
        ("/admin/fleet", "join", {}),
        ("/admin/access", "key", {"name": "second"}),
        ("/admin/orgs", "new", {"name": "PT Baru"}),
        (f"/admin/orgs/{customer.org_id}", "key", {"name": "lost"}),
    ):
        empty = browser.get(path)
        shown = browser.send(empty, form, fields)
        assert len(re.findall(SECRET, shown.text)) == 1, path
        assert shown.answer.request.method == "GET"
        for again in reloaded(browser, shown), browser.send(empty, form, fields):
            assert (again.status, re.findall(SECRET, again.text)) == (200, []), path
    made = customer.http.get("/v1/keys").json()["items"]
    assert [key["name"] for key in made] == ["first key", "laptop", "lost"]

    page = browser.get("/account")
    code = pyotp.TOTP(page.form("totp_on")["_seed"]).at(world.now)
    shown = browser.send(page, "totp_on", code=code)
    again = reloaded(browser, shown)
    assert ("Recovery codes" in shown.text, "Recovery codes" in again.text) == (True, False)
    assert again.status == 200


def test_a_waiting_secret_is_only_for_its_browser_and_survives_a_double_click(world):
    customer = world.customer()
    browser, other = (signed_in(world, operators_link(world, customer)) for _ in range(2))
    form = browser.get("/keys").form("new") | {"name": "laptop"}
    _, second = (browser.http.post("/keys", data=form, follow_redirects=False) for _ in range(2))
    address = second.headers["Location"]
    stored = world.read(lambda tx: tx.scalars(text("SELECT answer FROM flashes")).one())
    assert re.findall(SECRET, other.get(address).text) == []
    [key] = re.findall(SECRET, browser.get(address).text)
    assert (world.http(key).get("/v1/me").status_code, key.encode() in stored) == (200, False)


def test_a_reload_does_not_replace_the_link_that_was_just_sent(new_world, capfd):
    browser = Browser(new_world(sign_up=True, public_url="http://gardu.example.com"))
    page = browser.send("/sign-up", "link", email="baru@example.com")
    reloaded(browser, page)
    assert ("Check the email at baru@" in page.text, len(printed_links(capfd))) == (True, 1)
