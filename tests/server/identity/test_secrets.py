import pytest
from sqlalchemy import text

from gardu import ApiError
from gardu_server.ops.schema import metadata


def put(customer, name, value):
    return customer.http.put(f"/v1/secrets/{name}", json={"value": value})


def test_a_secret_is_given_only_to_the_job_that_names_it_and_is_stored_nowhere_in_clear(world):
    customer, other = world.customer(), world.customer()
    shown = "".join(put(customer, name, f"sesame-{name}").text for name in ("A", "B"))
    put(other, "A", "theirs")
    job = customer.submit(secrets="A", nodes=2)
    world.nodes[1].is_silent = True
    world.settle()
    put(customer, "A", "changed")
    world.nodes[1].is_silent = False
    world.nodes[1].listen()
    assert [n.process_of(job).assignment.secrets for n in world.nodes] == [{"A": "sesame-A"}] * 2
    world.run_for(1)
    assert world.nodes[0].link.desired().assignments[0].secrets == {}

    for path in ("secrets", "jobs", f"jobs/{job}/events", "audit-log"):
        shown += customer.http.get(f"/v1/{path}").text
    for table in metadata().tables:
        shown += repr(world.read(lambda tx, t=table: tx.execute(text(f"SELECT * FROM {t}")).all()))
    assert "sesame" not in shown
    assert b"sesame".hex() not in shown


def test_a_missing_secret_is_refused_and_a_deleted_one_fails_the_job_for_free(world):
    customer, other = world.customer(), world.customer()
    put(other, "A", "theirs")
    for spec in {"secrets": ["A"]}, {"image": "a", "registry_secret": "A"}:
        world.nodes[0].hello.runtime = "container"
        world.nodes[0].connect()
        with pytest.raises(ApiError, match="there is no secret 'A'"):
            customer.submit(**spec)
    put(customer, "A", "mine")
    job = customer.submit(secrets=["A"])
    assert customer.http.delete("/v1/secrets/A").status_code == 200
    world.settle()
    assert (customer.reason(job), customer.wallet().held_idr) == ("secret_missing", 0)


def test_bad_secrets_are_refused_without_being_repeated(world):
    customer = world.customer()
    bad = [("1A", "sesame"), ("MASTER_ADDR", "sesame"), ("A", "abc"), ("A", ""), ("A", "sesame\0")]
    for name, value in [*bad, ("A", "sesame" * 3000)]:
        answer = put(customer, name, value)
        assert (answer.status_code, "sesame" in answer.text) == (422, False)
    member = customer.http.post("/v1/members", json={"name": "v", "role": "viewer"}).json()
    key = customer.http.post("/v1/keys", json={"name": "v", "member_id": member["id"]}).json()
    assert (
        world.http(key["api_key"]).put("/v1/secrets/A", json={"value": "abcd"}).status_code == 403
    )
