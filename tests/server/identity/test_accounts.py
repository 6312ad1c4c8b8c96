from datetime import timedelta

import pytest
from sqlalchemy import select

from gardu_server.core.errors import Conflict
from gardu_server.identity import keys
from gardu_server.ops.schema import metadata


def member_of(world, customer, role):
    member = customer.http.post("/v1/members", json={"name": role, "role": role}).json()
    key = customer.http.post("/v1/keys", json={"name": role, "member_id": member["id"]}).json()
    return member["id"], world.http(key["api_key"])


def everything_stored(world):
    with world.platform.read() as tx:
        return repr([tx.execute(select(table)).all() for table in metadata().tables.values()])


ALLOWED = {
    "member": {"wallet", "jobs", "logs", "submit", "upload", "own key"},
    "billing": {"wallet", "audit", "own key"},
    "viewer": {"wallet", "jobs", "logs", "own key"},
}


def try_everything(http, job_id, member_id):
    return {
        "wallet": http.get("/v1/wallet"),
        "jobs": http.get("/v1/jobs"),
        "logs": http.get(f"/v1/jobs/{job_id}/logs"),
        "submit": http.post("/v1/jobs", json={"command": "x"}),
        "upload": http.post("/v1/code", content=b""),
        "cancel": http.post(f"/v1/jobs/{job_id}/cancel"),
        "audit": http.get("/v1/audit-log"),
        "member": http.post("/v1/members", json={"name": "x", "role": "owner"}),
        "project": http.post("/v1/projects", json={"name": "x"}),
        "key": http.post("/v1/keys", json={"name": "x", "member_id": member_id}),
        "own key": http.post("/v1/keys", json={"name": "x"}),
    }


def test_each_role_may_do_exactly_its_part_and_an_owner_everything(world):
    customer = world.customer()
    job_id = customer.submit()
    for role in (*ALLOWED, "owner"):
        _, http = member_of(world, customer, role)
        answers = try_everything(http, job_id, customer.caller.member_id)
        allowed = {name for name, answer in answers.items() if answer.status_code != 403}
        assert allowed == ALLOWED.get(role, answers.keys()), role


def test_a_change_of_role_and_a_removal_bind_the_members_keys_at_once(world):
    customer = world.customer()
    member_id, http = member_of(world, customer, "member")
    job_id = http.post("/v1/jobs", json={"command": "x"}).json()["id"]
    assert http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    assert http.delete(f"/v1/keys/{customer.caller.actor}").status_code == 403
    customer.http.put(f"/v1/members/{member_id}/role", json={"role": "Viewer"})
    assert http.post("/v1/jobs", json={"command": "x"}).status_code == 403
    customer.http.delete(f"/v1/members/{member_id}")
    assert http.get("/v1/me").status_code == 401


def test_a_replay_is_not_a_way_around_a_role(world):
    customer = world.customer()
    _, billing = member_of(world, customer, "billing")
    for route, body in {"jobs": {"command": "x"}, "projects": {"name": "x"}}.items():
        codes = [
            http.post(f"/v1/{route}", json=body, headers={"Idempotency-Key": route}).status_code
            for http in (customer.http, billing)
        ]
        assert codes == [201, 403]


def test_the_last_owner_and_the_last_admin_stay(world):
    customer = world.customer()
    route = f"/v1/members/{customer.caller.member_id}"
    assert customer.http.delete(route).status_code == 409
    assert customer.http.put(f"{route}/role", json={"role": "member"}).status_code == 409
    key_id = world.admin.get("/v1/me").json()["key_id"]
    assert world.admin.delete(f"/v1/admin/keys/{key_id}").status_code == 409
    with pytest.raises(Conflict, match="exists already"):
        world.write(keys.bootstrap)


def test_a_key_is_shown_once_and_can_be_revoked(world):
    customer = world.customer()
    made = customer.http.post("/v1/keys", json={"name": "ci"}).json()
    http = world.http(made["api_key"])
    assert http.get("/v1/me").json()["org_id"] == customer.org_id
    assert made["api_key"] not in customer.http.get("/v1/keys").text
    customer.http.delete(f"/v1/keys/{made['id']}")
    assert http.get("/v1/me").json()["code"] == "unauthenticated"


def test_a_secret_is_replayed_to_its_maker_and_never_stored_in_the_clear(world):
    other_key = world.admin.post("/v1/admin/keys", json={"name": "b"}).json()["api_key"]
    for route, body, field in [
        ("orgs", {"name": "a"}, "api_key"),
        ("keys", {"name": "a"}, "api_key"),
        ("join-tokens", {}, "token"),
    ]:
        first, again, by_other = (
            http.post(f"/v1/admin/{route}", json=body, headers={"Idempotency-Key": route})
            for http in (world.admin, world.admin, world.http(other_key))
        )
        secret = first.json()[field]
        assert (again.json()[field], by_other.status_code) == (secret, 409)
        assert secret[12:] not in everything_stored(world)


def test_every_change_to_money_quota_role_key_or_price_is_audited(world):
    customer, admin = world.customer(), world.admin
    org = f"/v1/admin/orgs/{customer.org_id}"
    since = admin.get("/v1/admin/audit-log").json()["items"][0]["id"]
    entry = admin.post(f"{org}/credits", json={"amount_idr": "1,5jt", "note": "promo"}).json()
    admin.post(f"{org}/credits/{entry['id']}/reverse", json={})
    admin.put(f"{org}/quota", json={"max_gpus": 4})
    member_id, _ = member_of(world, customer, "viewer")
    customer.http.put(f"/v1/members/{member_id}/role", json={"role": "billing"})
    customer.http.delete(f"/v1/members/{member_id}")
    job_id = customer.start()
    world.run_for(1)
    world.finish(job_id)
    admin.put("/v1/admin/gpu-types/CPU/price", json={"price_idr_per_gpu_hour": 5})
    assert admin.post(f"{org}/credits", json={"amount_idr": 0}).status_code == 422
    log = [e for e in reversed(admin.get("/v1/admin/audit-log").json()["items"]) if e["id"] > since]
    assert [entry["action"] for entry in log] == [
        "wallet.credited",
        "wallet.credit_reversed",
        "quota.set",
        "member.added",
        "key.created",
        "member.role_changed",
        "member.removed",
        "key.revoked",
        "attempt.charged",
        "price.set",
    ]
    assert log[0]["details"] == {"amount_idr": 1_500_000, "note": "promo"}
    assert log[5]["actor"] == customer.caller.actor
    assert (log[-1]["subject"], log[-1]["details"]) == (
        "cpu",
        {"before_idr": 74_000, "after_idr": 5},
    )


def test_a_join_token_works_once_and_expires(world):
    def join(token, name):
        body = {"token": token, "name": name, "credential": name.ljust(32, "x")}
        return world.http(None).post("/v1/agent/join", json=body).status_code

    used, late = (world.admin.post("/v1/admin/join-tokens").json()["token"] for _ in range(2))
    assert join(used, "n0") == 409  # A live node's name; the token is not spent on the refusal.
    assert [join(used, "a"), join(used, "a"), join(used, "b")] == [204, 204, 401]
    world.now += timedelta(hours=1)
    assert join(late, "c") == 401
