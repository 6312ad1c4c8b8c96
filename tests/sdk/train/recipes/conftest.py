import pytest
import torch

from tests.support.stacks import Embedded
from tests.support.warm_nodes import WarmNodes


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Torch's threads spin while they wait for each other, which is long on busy cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with WarmNodes(tmp_path_factory.mktemp("embedded")) as made:
        yield made
        made.assert_sound()


@pytest.fixture
def no_shared_mount(tmp_path_factory):
    """Few tests need it, so it is not kept up."""
    with WarmNodes(tmp_path_factory.mktemp("no-shared-mount"), has_shared_mount=False) as made:
        yield made
        made.assert_sound()


@pytest.fixture
def cold_nodes(tmp_path_factory):
    """Each process of a job imports everything itself, as it does for a user."""
    with Embedded(tmp_path_factory.mktemp("cold"), hold_seconds=5) as made:
        yield made
        made.assert_sound()
