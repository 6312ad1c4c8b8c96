import pytest

from tests.support.stacks import Embedded


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    """Two nodes of two slots."""
    with Embedded(tmp_path_factory.mktemp("embedded"), hold_seconds=5) as made:
        yield made
        made.assert_sound()


@pytest.fixture
def no_shared_mount(tmp_path_factory):
    """The same, but checkpoints go through the store. Few tests need it, so it is not kept up."""
    with Embedded(tmp_path_factory.mktemp("no-shared-mount"), nodes=0, hold_seconds=5) as made:
        for name in "ab":
            made.join(name, **{"shared-dir": None})
        yield made
        made.assert_sound()
