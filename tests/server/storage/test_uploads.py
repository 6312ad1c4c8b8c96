"""No upload takes another's place unasked, and a browser's folder follows the CLI's rules."""

import base64
import io
import tarfile
import zipfile

import pytest

from gardu.files import archive
from gardu_server.storage import code
from tests.support.recovery import on_sqlite


@pytest.fixture
def customer(world):
    return world.customer()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as made:
        for name, text in files.items():
            made.writestr(name, text)
    return buffer.getvalue()


def plain_tar(name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as made:
        made.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


def test_a_second_upload_joins_the_first(world, customer, tmp_path):
    def upload(content, sender=customer, **query):
        return sender.http.post("/v1/code", content=content, params=query)

    first = upload(zipped({"app/a.py": "old", "app/b.py": "b"})).json()["id"]
    second = upload(plain_tar("c.py"), add_to=first).json()["id"]
    newer = zipped({"a.py": "new"})
    assert upload(newer, add_to=second).json()["code"] == "file_exists"
    assert upload(newer, world.customer(), add_to=second).status_code == 404
    third = upload(newer, add_to=second, overwrite=True).json()["id"]
    blob = world.write(code.blob_of, customer.org_id, third)
    (tmp_path / "a.tgz").write_bytes(b"".join(blob.read(world.platform.settings)))
    archive.unpack(tmp_path / "a.tgz", tmp_path / "code", 100)
    found = {path.name: path.read_text() for path in (tmp_path / "code").iterdir()}
    assert found == {"a.py": "new", "b.py": "b", "c.py": ""}


@on_sqlite
def test_a_folders_list_gets_the_clis_choice(customer):
    listing = {"paths": [".gitignore", "a.py", "data/a/b", "env/pyvenv.cfg", "env/x", ".git/HEAD"]}
    assert customer.http.post("/v1/code/choices", json=listing).json()["needs"] == [".gitignore"]
    listing["contents"] = {".gitignore": base64.b64encode(b"data/").decode()}
    answer = customer.http.post("/v1/code/choices", json=listing).json()
    assert answer == {"needs": [], "chosen": [".gitignore", "a.py"], "left_out": ["data/", "env/"]}
    assert customer.http.post("/v1/code/choices", json={"paths": ["../a"]}).status_code == 422


def test_a_volumes_file_is_replaced_only_where_that_is_allowed(customer):
    customer.client.volumes.create("data")
    route = "/v1/volumes/data/content"

    def put(content, **query):
        return customer.http.put(route, content=content, params={"path": "a", **query})

    assert [put(b"old", overwrite=False).status_code for _ in range(2)] == [200, 200]
    assert put(b"new", overwrite=False).json()["code"] == "file_exists"
    assert customer.http.get(route, params={"path": "a"}).content == b"old"
    assert put(b"new").is_success
    assert customer.http.get(route, params={"path": "a"}).content == b"new"


@on_sqlite
def test_a_refusal_can_name_a_file_that_is_not_utf_8(customer):
    answer = customer.http.post("/v1/code", content=plain_tar("../\udcff"))
    assert (answer.status_code, answer.json()["code"]) == (422, "invalid")
