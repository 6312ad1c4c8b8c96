import pytest

from gardu_worker.providers import pod_status
from gardu_worker.providers.pod_manifest import HELD_IMAGE


@pytest.mark.parametrize(
    ("image", "missing", "is_problem"),
    [
        pytest.param(HELD_IMAGE, HELD_IMAGE, False, id="held"),
        pytest.param("own:1", HELD_IMAGE, False, id="released-with-its-old-state"),
        pytest.param("own:1", "own:1", True, id="released"),
    ],
)
def test_only_the_customers_own_image_can_be_missing(image, missing, is_problem):
    message = f'Container image "{missing}" is not present with pull policy of Never'
    waiting = {"reason": "ErrImageNeverPull", "message": message}
    status = {"containerStatuses": [{"image": image, "state": {"waiting": waiting}}]}
    assert bool(pod_status.problem(status)) == is_problem
