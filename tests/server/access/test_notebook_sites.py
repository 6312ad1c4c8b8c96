"""Who opens a notebook from the dashboard. The real JupyterLab is in tests/browser."""

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.dashboard import add_person, give_address, signed_in
from tests.support.sites import PAGE, SiteAgent, Tab, enter, running_app


def test_it_admits_whom_ssh_admits_for_as_long_as_they_may(new_world):
    world = give_address(new_world(node_dead_seconds=86400))
    customer, app = world.customer(), world.keep(running_app())
    job_id, plain_id = customer.start(kind="notebook", command=None), customer.start()
    agent, way_in = SiteAgent(world, job_id, app), f"/open/{job_id}"
    owner, colleague = (
        signed_in(world, add_person(world, customer, r)) for r in ("owner", "member")
    )
    stranger = signed_in(world, add_person(world, world.customer(), "owner", "lain@example.com"))

    assert [way_in in who.get(f"/jobs/{job_id}").links for who in (owner, colleague)] == [
        True,
        False,
    ]
    assert [who.get(way_in).status for who in (colleague, stranger)] == [403, 404]
    assert owner.get(f"/open/{plain_id}").status == 409
    tab = enter(owner, job_id)
    entries = customer.http.get("/v1/audit-log").json()["items"]
    [entry] = [one for one in entries if one["action"] == "job.entered"]
    assert (entry["subject"], entry["details"]["through"]) == (job_id, "browser")
    with_key = {"Authorization": f"Bearer {customer.key}"}
    assert Tab(world, tab.origin).ask("/", with_key).status_code == 401  # It would leave no entry.

    agent.is_listening = False
    starting = tab.ask("/", PAGE)
    assert (starting.status_code, starting.headers["Refresh"]) == (503, "2")
    agent.is_listening = True
    seen = tab.ask("/api/kernels", with_key).json()["headers"]
    assert (seen["authorization"], "cookie" in seen) == ("token jupyters-token", False)

    with tab.connect() as socket:
        route = f"/v1/members/{entry['details']['member_id']}/role"
        customer.http.put(route, json={"role": "member"}).raise_for_status()
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.recv(60)
    assert tab.ask("/").status_code == 403
