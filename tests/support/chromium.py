"""Chromium with no network but loopback."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import program

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@contextmanager
def chromium():
    expect.set_options(timeout=60_000)
    no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost"
    with sync_playwright() as playwright:
        # The same engine without the browser's own windows, which cost as much as the pages do.
        path = program("chromium-headless-shell", "chromium-headless-shell")
        yield playwright.chromium.launch(executable_path=path, args=[no_names])


def new_tab(browser, url, problems, **options):
    """In a profile of its own. Errors in the console and requests to elsewhere are problems."""
    usual = {"viewport": DESKTOP, "locale": "en-GB", "timezone_id": "Asia/Jakarta"}
    tab = browser.new_context(base_url=url, **usual | options).new_page()
    tab.set_default_timeout(60_000)
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
    tab.on(
        "dialog",
        lambda dialog: (
            dialog.accept() if dialog.type == "confirm" else problems.append(dialog.message)
        ),
    )
    return tab
