"""A private volume is for the member who made it, and the organisation's owners."""

import pytest

from gardu import Client
from gardu.errors import ApiError
from tests.support.processes import gardu
from tests.support.recovery import on_sqlite


def member_of(customer, name):
    member = customer.client.add_member(name, "member")
    key = customer.client.create_key(name, member_id=member.id).api_key
    return customer.world.keep(Client(customer.world.url, key)), key


def test_a_colleague_can_neither_read_change_nor_mount_it(world, tmp_path):
    customer = world.customer()
    (own, _), (colleague, key) = member_of(customer, "own"), member_of(customer, "colleague")
    (file := tmp_path / ".bashrc").write_text("true")
    assert own.volumes.create("home", private=True).private_member_id == own.me().member_id
    own.volumes.upload(file, "home", "/")
    colleague.volumes.create("theirs")
    service = {"name": "app", "command": "x", "min_replicas": 0}
    colleague.endpoints.create(service)
    for use in [
        lambda client: list(client.volumes.files("home")),
        lambda client: client.volumes.download("home", "/", tmp_path / "got"),
        lambda client: client.volumes.upload(file, "home", "again/"),
        lambda client: client.volumes.snapshot("home"),
        lambda client: client.transfers.start_import("theirs", "/", "home:/"),
        lambda client: client.submit({"command": "x", "volumes": ["home:ro"]}),
        lambda client: client.endpoints.create(service | {"name": "b", "volumes": ["home:ro"]}),
    ]:
        with pytest.raises(ApiError, match="is private"):
            use(colleague)
        use(own)
    with pytest.raises(ApiError, match="is private"):
        colleague.endpoints.update(service | {"volumes": ["home:ro"]})
    assert world.http(key).delete("/v1/volumes/home").status_code == 403
    assert ".bashrc" in [found.path for found in customer.client.volumes.files("home")]


@on_sqlite
def test_a_dev_machine_does_not_take_a_colleagues_volume_for_its_home(world, tmp_path):
    customer = world.customer()
    colleague, _ = member_of(customer, "colleague")
    colleague.volumes.create(f"dev-lab-{customer.caller.member_id[-8:]}", private=True)
    done = gardu("dev", tmp_path, "--name=lab", GARDU_URL=world.url, GARDU_API_KEY=customer.key)
    assert (done.returncode, "is not your own" in done.stderr) == (2, True)
