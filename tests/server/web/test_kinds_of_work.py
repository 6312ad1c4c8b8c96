"""A page shows what fits its kind of work."""

from tests.support.recovery import on_sqlite


@on_sqlite
def test_a_stopped_dev_machine_says_how_to_resume_it(customer, browser):
    customer.volumes.create("home")
    machine = customer.client.submit({"kind": "dev", "name": "lab", "volumes": ["home"]})
    assert "To resume it" not in browser.get(f"/jobs/{machine.id}").text
    customer.cancel(machine.id)
    assert "To resume it" in browser.get(f"/jobs/{machine.id}").text
    assert "To resume it" not in browser.get(f"/jobs/{customer.cancel(customer.submit()).id}").text


@on_sqlite
def test_a_plain_service_shows_no_tokens(customer, browser):
    customer.client.endpoints.create({"name": "web", "command": "x", "min_replicas": 0})
    customer.client.endpoints.create({"name": "chat", "model": "debug", "min_replicas": 0})
    assert "First token" not in browser.get("/endpoints/web").text
    assert "First token" in browser.get("/endpoints/chat").text
