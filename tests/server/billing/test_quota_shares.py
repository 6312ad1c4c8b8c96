"""Limits by GPU type and project, and asking for more."""

import pytest

from gardu import ApiError
from tests.support.recovery import on_sqlite


@pytest.fixture
def customer(world):
    made = world.customer()
    made.client.create_project("riset")
    return made


def limit(customer, **share):
    route = f"/v1/admin/orgs/{customer.org_id}/quota/shares"
    return customer.world.admin.put(route, json=share)


def decide(world, request, approve):
    route = f"/v1/admin/quota/requests/{request['id']}/decision"
    return world.admin.post(route, json={"approve": approve, "note": "Baik"})


@pytest.mark.parametrize(
    ("share", "others"), [({"project": "riset"}, "running"), ({"gpu_type": "cpu"}, "queued")]
)
@on_sqlite
def test_a_share_binds_within_one_pass_and_a_request_lifts_it(world, customer, share, others):
    limit(customer, **share, max_gpus=4).raise_for_status()
    with pytest.raises(ApiError, match=r"needs 5 GPUs, and the quota for \w+ is 4"):
        customer.submit(project="riset", gpus_per_node=5)
    ids = [customer.submit(project=name, gpus_per_node=2) for name in ["riset"] * 3 + ["default"]]
    world.settle()
    world.settle()
    assert [customer.job(job_id).state for job_id in ids] == [
        "running",
        "running",
        "queued",
        others,
    ]
    assert customer.job(ids[2]).reason.code == "quota_exceeded"
    customer.set_quota(max_queued_jobs=9)
    assert [(s.max_gpus, s.gpus_in_use) for s in customer.client.quota().shares] == [(4, 4)]
    request = customer.http.post("/v1/quota/requests", json=share | {"value": 6}).json()
    assert [decide(world, request, approve).status_code for approve in (True, True, False)] == [
        200,
        200,
        409,
    ]
    world.settle()
    assert customer.job(ids[2]).state == "running"
    assert limit(customer, **share).json()["shares"] == []


def test_requests_are_checked_and_never_lower_a_limit(world, customer):
    def ask(**body):
        return customer.http.post("/v1/quota/requests", json=body)

    assert "nothing to raise" in ask(value=8).text
    customer.set_quota(max_gpus=4, max_storage_gb=10)
    wrong = ask(value=4), ask(value="4,5"), ask(value=9, limit="max_storage_gb", project="riset")
    assert [answer.status_code for answer in wrong] == [422] * 3
    gpus, storage = ask(value=8).json(), ask(value="20,5", limit="max_storage_gb").json()
    assert ask(value=9).status_code == 409
    customer.set_quota(max_gpus=16, max_storage_gb=10)
    assert (
        decide(world, gpus, True).json()["state"],
        decide(world, storage, False).json()["note"],
    ) == ("approved", "Baik")
    assert (customer.client.quota().max_gpus, customer.client.quota().max_storage_gb) == (16, 10)
    assert world.customer().http.get("/v1/quota/requests").json()["items"] == []
