"""A form that was opened before someone else's change does not undo it."""

import pytest

from tests.support.recovery import on_sqlite

POOL = "name: a\nprovider: manual\ngpu_type: cpu\ngpus_per_node: 8"


def approve(world, customer, **wanted):
    asked = customer.http.post("/v1/quota/requests", json=wanted).json()
    route = f"/v1/admin/quota/requests/{asked['id']}/decision"
    world.admin.post(route, json={"approve": True}).raise_for_status()


@on_sqlite
def test_an_old_quota_page_keeps_an_approval(world, browser, customer):
    customer.set_quota(max_gpus=8, max_storage_gb=5)
    share = {"gpu_type": "cpu", "max_gpus": 4}
    world.admin.put(f"/v1/admin/orgs/{customer.org_id}/quota/shares", json=share)
    old = browser.get("/admin/quotas")
    approve(world, customer, value=32)
    approve(world, customer, value=16, gpu_type="cpu")
    mistyped = browser.send(old, customer.org_id, max_queued_jobs="many", max_storage_gb="")
    assert mistyped.status == 422
    assert browser.send(mistyped, customer.org_id, max_queued_jobs="7").status == 200
    assert browser.send(old, f"{customer.org_id}gpu_typecpu").status == 200
    quota = customer.client.quota()
    assert (quota.max_gpus, quota.max_queued_jobs, quota.max_storage_gb) == (32, 7, None)
    assert quota.shares[0].max_gpus == 16


@on_sqlite
@pytest.mark.parametrize("final", [10, 8])
def test_a_field_that_both_changed_is_overwritten_only_knowingly(world, browser, customer, final):
    customer.set_quota(max_gpus=8, max_queued_jobs=1)
    old = browser.get("/admin/quotas")
    customer.set_quota(max_gpus=32, max_queued_jobs=2)
    refused = browser.send(old, customer.org_id, max_gpus="10")
    assert (refused.status, "was changed to 32" in refused.text) == (409, True)
    assert refused.form(customer.org_id)["max_gpus"] == "10"
    assert customer.client.quota().max_gpus == 32
    browser.send(refused, customer.org_id, max_gpus=str(final))
    quota = customer.client.quota()
    assert (quota.max_gpus, quota.max_queued_jobs) == (final, 2)


@on_sqlite
def test_every_form_that_replaces_something_keeps_the_others_change(world, browser, customer):
    budget = customer.billing.create_budget(5000)
    hook = customer.client.webhooks.create("https://example.com/a")
    member = customer.client.add_member("App", "owner")
    org = f"/admin/orgs/{customer.org_id}"
    for path, form, theirs, mine in (
        (org, "terms", {"credit_limit_idr": "Rp5.000"}, {"payment_days": "14"}),
        ("/billing/budgets", budget.id, {"hard_stop": "true"}, {"amount_idr": "Rp9.000"}),
        ("/billing/profile", "profile", {"email": "ap@example.com"}, {"address": "Jl. Contoh"}),
        (f"/webhooks/{hook.id}", "update", {"events:list": "job.*"}, {"url": "https://b.example"}),
        ("/members", f"role-{member.id}", {"role": "viewer"}, {}),
        ("/admin/nodes/n0", "topology", {"leaf": "l1"}, {"fabric": "ib"}),
        ("/account", "name", {"name": "Nama Baru"}, {}),
    ):
        old = browser.get(path)
        browser.send(path, form, theirs)
        saved = browser.send(old, form, mine)
        assert saved.status == 200, path
        assert saved.form(form).items() >= (theirs | mine).items(), path


def test_a_spec_is_merged_by_field_and_a_deleted_thing_stays_deleted(world, browser, customer):
    browser.send("/admin/pools", "new", {"spec:yaml": POOL})
    browser.send("/endpoints", "new", name="chat", model="debug")
    for path, form, theirs, mine in (
        ("/admin/pools", "pool-a", "fabric: ib", "image: example.com/a"),
        ("/endpoints/chat", "update", "env: {A: one}", "env: {B: two}"),
    ):
        old = browser.get(path)
        for line in theirs, mine:
            spec = old.form(form)["spec:yaml"].replace("env: {}\n", "")
            saved = browser.send(old, form, {"spec:yaml": f"{spec}\n{line}"})
            assert saved.status == 200, saved.text
    assert customer.client.endpoints.get("chat").spec["env"] == {"A": "one", "B": "two"}
    pool = world.admin.get("/v1/admin/pools/a").json()["spec"]
    assert (pool["fabric"], pool["image"]) == ("ib", "example.com/a")

    route, share = f"/v1/admin/orgs/{customer.org_id}/quota/shares", {"gpu_type": "cpu"}
    world.admin.put(route, json=share | {"max_gpus": 4})
    old = browser.get("/admin/quotas")
    world.admin.put(route, json=share)
    assert browser.send(old, f"{customer.org_id}gpu_typecpu").status == 409
    assert customer.client.quota().shares == []
