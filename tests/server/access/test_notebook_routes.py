"""Who may open a notebook. A real one is opened in tests/browser/test_notebook.py."""

import json

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.recovery import on_sqlite


def refusal(world, customer, job_id):
    url = f"{world.url.replace('http', 'ws')}/v1/jobs/{job_id}/notebook"
    headers = {"Authorization": customer.http.headers["Authorization"]}
    with pytest.raises(InvalidStatus) as refused, connect(url, additional_headers=headers):
        pass
    return refused.value.response.status_code, json.loads(refused.value.response.body)["detail"]


@on_sqlite
def test_only_ones_own_notebook_opens_and_only_while_it_runs(world):
    customer = world.customer()
    not_ready = 503, "The notebook is not ready. Try again shortly."
    assert refusal(world, customer, customer.start()) == (409, "This job is not a notebook.")
    job_id = customer.submit(kind="notebook", command=None)
    assert refusal(world, customer, job_id) == not_ready
    world.settle()
    assert refusal(world, customer, job_id) == not_ready
    assert refusal(world, world.customer(), job_id)[0] == 404
    world.finish(job_id)
    assert refusal(world, customer, job_id)[1].startswith("This notebook has ended.")
