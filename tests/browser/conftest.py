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
    assert complaints == []
