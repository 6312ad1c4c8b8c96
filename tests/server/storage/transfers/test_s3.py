from contextlib import closing

import pytest

from gardu.files.chunks import CHUNK_BYTES
from gardu_server.storage.transfers.errors import Stopped
from gardu_server.storage.transfers.s3_client import S3Client
from tests.support.recovery import on_sqlite
from tests.support.servers import Seaweed

pytestmark = on_sqlite


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with closing(Seaweed(tmp_path_factory.mktemp("seaweed"))) as server:
        yield server


class Bucket:
    """A prefix of the test's own."""

    def __init__(self, seaweed, rig):
        self.s3, self.rig, self.prefix = seaweed.s3, rig, f"{rig.customer.org_id}/"
        self.url = f"s3://gardu/{self.prefix}"
        self.access = {"secrets": ["KEY"], "endpoint": seaweed.endpoint}
        rig.customer.client.set_secret("KEY", ":".join(seaweed.login))

    def put(self, key, data):
        self.s3.put_object(Bucket="gardu", Key=self.prefix + key, Body=data)

    def contents(self):
        found = self.s3.list_objects_v2(Bucket="gardu", Prefix=self.prefix).get("Contents", ())
        keys = [one["Key"] for one in found if not one["Key"].endswith("/")]
        return {
            key.removeprefix(self.prefix): self.s3.get_object(Bucket="gardu", Key=key)[
                "Body"
            ].read()
            for key in keys
        }

    def unfinished_uploads(self):
        return self.s3.list_multipart_uploads(Bucket="gardu", Prefix=self.prefix).get("Uploads", [])

    def imported(self, key="", path="/", **options):
        return self.rig.imported(self.url + key, path, **self.access | options)

    def start_export(self, path="/", key="", **options):
        return self.rig.transfers.start_export(
            "data", path, self.url + key, **self.access | options
        )

    def exported(self, *arguments, **options):
        return self.rig.finish(self.start_export(*arguments, **options))


@pytest.fixture
def rig(new_rig, seaweed):
    return new_rig(seaweed.endpoint.removeprefix("http://"))


@pytest.fixture
def bucket(seaweed, rig):
    return Bucket(seaweed, rig)


@pytest.fixture
def before(monkeypatch):
    """Runs an action once, before the first request to S3 that has this parameter's value."""

    def arrange(operation, action, **wanted):
        real, pending = S3Client.call, [action]

        def call(client, name, **parameters):
            if name == operation and wanted.items() <= parameters.items() and pending:
                pending.pop()()
            return real(client, name, **parameters)

        monkeypatch.setattr(S3Client, "call", call)

    return arrange


def kill_worker():
    raise Stopped


def test_a_prefix_arrives_and_a_repeat_moves_only_what_differs(rig, bucket, large):
    contents = {"a/ñ 100%+?.txt": b"odd", "a/b/c": b"deep", "a/empty": b"", "a/large": large}
    for key, data in (contents | {"ab": b"beside"}).items():
        bucket.put(key, data)
    done = bucket.imported("a", "/a")
    assert (done.reason, done.files, done.moved_bytes) == (None, 4, len(large) + 7)
    assert rig.contents() == contents
    bucket.put("a/b/c", b"newer")
    assert bucket.imported("a/", "/a").moved_bytes == 5
    assert bucket.imported("ab", "/one").files == 1
    assert rig.contents() == contents | {"a/b/c": b"newer", "one": b"beside"}
    assert bucket.imported("absent").reason.code == "not_found"


def test_an_object_that_changes_after_the_listing_is_listed_again(rig, bucket, before):
    bucket.put("a", b"old")
    before("get_object", lambda: bucket.put("a", b"new"))
    assert bucket.imported().state == "succeeded"
    assert rig.contents() == {"a": b"new"}
    assert bucket.imported().moved_bytes == 0


def test_a_large_object_resumes(rig, bucket, large):
    bucket.put("large", large)
    rig.customer.set_quota(max_storage_gb=0.01)
    assert bucket.imported().reason.code == "quota_exceeded"
    rig.customer.set_quota()
    assert bucket.imported().moved_bytes == len(large) - CHUNK_BYTES
    assert rig.contents() == {"large": large}


def test_only_the_organisations_own_key_is_used(rig, bucket, seaweed, monkeypatch):
    bucket.put("a", b"private")
    names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    for name, value in zip(names, seaweed.login, strict=True):
        monkeypatch.setenv(name, value)
        rig.customer.client.set_secret(name, value)
    monkeypatch.setenv("AWS_PROFILE", "the-servers-own")
    assert bucket.imported(secrets=[]).reason.code == "access_denied"
    rig.customer.client.set_secret("KEY", f"{seaweed.login[0]}:wrong")
    assert "403 SignatureDoesNotMatch" in bucket.imported().reason.message
    assert bucket.imported(secrets=names).state == "succeeded"


def test_an_endpoint_is_guarded_like_any_address(rig, bucket, site):
    rig.customer.put("data", "a", b"x")
    assert bucket.imported(endpoint=site.url).reason.code == "not_allowed"
    assert bucket.exported(endpoint=site.url).reason.code == "not_allowed"
    assert site.asked == []


def test_a_folder_is_exported_and_a_repeat_sends_only_what_differs(rig, bucket, large, tmp_path):
    contents = {"ñ 100%+?.txt": b"odd", "b/c": b"deep", "empty": b"", "large": large}
    for path, data in contents.items():
        rig.customer.put("data", f"out/{path}", data)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/latest").symlink_to("b")
    rig.customer.volumes.upload(tmp_path / "links", "data", "out", keep_links=True)
    rig.customer.put("data", "outside", b"x")
    rig.customer.volumes.snapshot("data", "v1")
    done = bucket.exported("/out", "v")
    assert (done.reason, done.done_files, done.skipped_links) == (None, 5, 1)
    assert bucket.contents() == {f"v/{path}": data for path, data in contents.items()}
    rig.customer.put("data", "out/b/c", b"DEEP")
    assert bucket.exported("/out", "v/").moved_bytes == 4
    assert bucket.exported("/out/b/c", "old", snapshot="v1").state == "succeeded"
    assert (bucket.contents()["v/b/c"], bucket.contents()["old"]) == (b"DEEP", b"deep")


def test_an_export_goes_on_from_its_last_part(rig, bucket, large, before):
    rig.customer.put("data", "large", large)
    before("upload_part", kill_worker, PartNumber=3)
    export = bucket.start_export()
    assert rig.finish(export).state == "running"
    assert bucket.contents() == {}
    done = rig.finish(export, rig.new_runner())
    assert done.state == "succeeded"
    assert len(large) <= done.moved_bytes < len(large) + 1000
    assert bucket.contents() == {"large": large}


def test_a_cancelled_export_leaves_no_parts(rig, bucket, large, before):
    rig.customer.put("data", "large", large)
    export, seen = bucket.start_export(), []

    def cancel():
        seen.extend(bucket.unfinished_uploads())
        rig.transfers.cancel(export.id)
        rig.runner.step()

    before("upload_part", cancel, PartNumber=2)
    assert rig.finish(export).state == "cancelled"
    assert (len(seen), bucket.unfinished_uploads(), bucket.contents()) == (1, [], {})


def test_an_export_stops_at_the_operators_total(rig, bucket, large):
    rig.customer.put("data", "large", large)
    rig.set_limits(max_gb_per_job=0.02)
    failed = bucket.exported()
    assert (failed.reason.code, bucket.unfinished_uploads()) == ("outbound_limit", [])
    assert CHUNK_BYTES < failed.moved_bytes <= 0.02 * 10**9
