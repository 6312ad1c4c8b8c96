"""Each page on a desktop, a phone, and with no data. GARDU_SCREENSHOTS=FOLDER keeps pictures."""

import os
import re
from contextlib import closing

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from gardu_server.core.settings import Settings
from gardu_server.ops.schema import open_platform
from tests.support.chromium import DESKTOP, PHONE
from tests.support.dashboard import HOSTILE, furnished, give_address, operators_link, paths_of
from tests.support.world import World

SCREENSHOTS = os.environ.get("GARDU_SCREENSHOTS")
VIOLATIONS = "options => axe.run(options).then(results => results.violations)"
# `region` is slow, and never finds anything serious. Only experimental rules need the preload.
EVERY_RULE = {
    "resultTypes": ["violations"],
    "preload": False,
    "rules": {"region": {"enabled": False}},
}
# For pages whose markup has been checked on another screen.
RULES_OF_APPEARANCE = EVERY_RULE | {
    "runOnly": ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
}
SCREENS = {
    "desktop": {"viewport": DESKTOP},
    "phone": {"viewport": PHONE, "locale": "id-ID", "color_scheme": "dark"},
}


def data_dir(folders):
    open_platform(Settings(data_dir=(folder := folders.mktemp("data"))), migrate=True).close()
    return folder


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    text = "Laboratorium Contoh" if SCREENSHOTS else HOSTILE + "x" * 60
    made = furnished(text, data_dir=data_dir(tmp_path_factory))
    with closing(made[0]):
        yield made


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    with closing(give_address(World(nodes=0, data_dir=data_dir(tmp_path_factory)))) as world:
        yield world, world.customer(0), None


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("state", "screen", "rules"),
    [
        pytest.param("full", "desktop", EVERY_RULE, id="full-desktop"),
        pytest.param("full", "phone", RULES_OF_APPEARANCE, id="full-phone"),
        pytest.param("empty", "phone", EVERY_RULE, id="empty-phone"),
    ],
)
def test_it_fits_the_screen_and_axe_finds_nothing_serious(request, new_tab, state, screen, rules):
    world, customer, ids = request.getfixturevalue(state)
    stranger, tab = (new_tab(world.url, **SCREENS[screen]) for _ in range(2))
    tab.goto(operators_link(world, customer))
    public = [(stranger, path) for path in ("/sign-in", "/pricing")]
    for page in stranger, tab:
        page.add_init_script(Axe().axe_script)  # Sent once, and not again for each page.
    faults = []
    for number, (page, path) in enumerate(public + [(tab, path) for path in paths_of(ids)]):
        assert page.goto(path).ok, path
        if SCREENSHOTS:
            name = "-".join([state, screen, f"{number:02}", *re.findall("[a-z]{3,}", path)[:3]])
            page.screenshot(path=f"{SCREENSHOTS}/{name}.png", full_page=True)
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
            faults.append((path, "wider than the screen"))
        faults += [
            (path, found["id"], found["nodes"][0]["html"][:200])
            for found in page.evaluate(VIOLATIONS, rules)
            if found["impact"] in ("serious", "critical")
        ]
    assert faults == []


def test_times_are_in_the_viewers_zone(new_tab, full):
    world, customer, _ = full
    for zone, shown in (
        ("Asia/Jayapura", "28 Nov 2026, 02:00"),
        ("Europe/London", "27 Nov 2026, 17:00"),
    ):
        tab = new_tab(world.url, timezone_id=zone)
        tab.goto(operators_link(world, customer))
        tab.goto("/projects")
        expect(tab.locator("time").first).to_have_text(shown)


def test_the_keyboard_is_enough_on_a_phone(new_tab, full):
    world, customer, _ = full
    tab = new_tab(world.url, viewport=PHONE)
    tab.goto(operators_link(world, customer))

    def reach(text):
        for _ in range(40):
            tab.keyboard.press("Tab")
            if tab.evaluate("document.activeElement.textContent") == text:
                return tab.keyboard.press("Enter")
        pytest.fail(f"{text} cannot be reached")

    reach("Menu")
    reach("Projects")
    tab.wait_for_url("/projects")
    reach("New project")
    tab.keyboard.press("Tab")
    tab.keyboard.type("papan-ketik\n")
    expect(tab.get_by_role("cell", name="papan-ketik")).to_be_visible()


def test_the_calculator_and_the_apis_own_page(new_tab, full):
    tab = new_tab(full[0].url)
    tab.goto("/pricing")
    tab.get_by_label("Hours").fill("x")
    expect(tab.locator("#preview .error")).to_be_visible()
    tab.get_by_label("Hours").fill("1,5")
    expect(tab.locator("#preview")).to_contain_text("Rp888.000")
    tab.goto("/docs")
    expect(tab.get_by_text("/v1/jobs", exact=True).first).to_be_visible()


def test_enter_in_a_note_decides_nothing(new_tab, full):
    world, customer, _ = full
    tab = new_tab(world.url)
    tab.goto(operators_link(world, customer))
    tab.goto("/admin/quotas")
    tab.get_by_label("Note to the customer").press_sequentially("No\n")
    tab.get_by_role("button", name="Decline").click()
    tab.goto("/quota")
    expect(tab.locator("#requests")).to_contain_text("Declined")


def test_many_open_jobs_leave_the_browser_a_connection(new_tab, full):
    world, customer, ids = full
    first = new_tab(world.url)
    first.goto(operators_link(world, customer))
    for _ in range(6):  # As many as Chromium opens to one host.
        tab = first.context.new_page()
        with tab.expect_request(re.compile("/logs")):
            tab.goto(f"/jobs/{ids['job_id']}")
    assert first.goto("/projects", timeout=30_000).ok
