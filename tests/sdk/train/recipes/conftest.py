import pytest

from tests.support.jobs import BRISK
from tests.support.stacks import Embedded


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """Two nodes of two slots."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", BRISK["PYTHONPATH"])
        with Embedded(tmp_path_factory.mktemp("embedded"), hold_seconds=5) as made:
            yield made
            made.assert_sound()
