import pytest

from tests.support import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium.chromium() as launched:
        yield launched


@pytest.fixture
def new_tab(browser):
    complaints = []
    yield lambda url, **options: chromium.new_tab(browser, url, complaints, **options)
    for context in browser.contexts:
        context.close()
    # Chromium logs each refusal, and an upload asks before it overwrites by getting this one.
    assert [text for text in complaints if "409 (Conflict)" not in text] == []
