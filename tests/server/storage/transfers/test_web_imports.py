import base64
import hashlib

import pytest

from gardu.files.chunks import CHUNK_BYTES
from gardu_server.storage.transfers.run import RETRY_PAUSES_SECONDS
from tests.support.recovery import column, on_sqlite

pytestmark = on_sqlite


def test_a_file_arrives_and_a_repeat_moves_only_what_differs(rig, site):
    site.files["/sets/ñ a.csv"] = b"first"
    url = f"{site.url}/sets/%C3%B1%20a.csv"
    done = rig.imported(url)
    assert (done.state, done.files, done.size_bytes, done.moved_bytes) == ("succeeded", 1, 5, 5)
    assert len(site.asked) == 1, "an address that works only once must be enough"
    again = rig.imported(url)
    assert (again.done_files, again.done_bytes, again.moved_bytes) == (1, 5, 0)
    rig.customer.put("data", "ñ a.csv", b"other")
    assert rig.imported(url).moved_bytes == 5
    site.files["/sets/ñ a.csv"] = b"newer"
    for path in ("/", "/new/", "/new", "/named.csv"):
        assert rig.imported(url, path).moved_bytes == 5 * (path != "/new")
    assert rig.contents() == dict.fromkeys(["named.csv", "new/ñ a.csv", "ñ a.csv"], b"newer")
    assert rig.customer.wallet().balance_idr == 10_000_000


@pytest.mark.parametrize(
    ("lacks", "starts"),
    [
        pytest.param(None, [0, CHUNK_BYTES, 2 * CHUNK_BYTES], id="resumed"),
        pytest.param("has_ranges", [0, CHUNK_BYTES, 2 * CHUNK_BYTES], id="range-ignored"),
        pytest.param("has_etags", [0, 0, 0], id="nothing-tells-versions-apart"),
    ],
)
def test_a_broken_download_goes_on_from_its_last_chunk(rig, site, large, lacks, starts):
    site.files["/big"], site.break_at = large, [CHUNK_BYTES + 9, 2 * CHUNK_BYTES + 1]
    if lacks:
        setattr(site, lacks, False)
    done = rig.imported(f"{site.url}/big")
    assert (done.state, done.done_bytes, done.reason) == ("succeeded", len(large), None)
    assert site.starts() == starts
    assert rig.contents() == {"big": large}
    assert column(rig.world, "fetched_chunks.number") == []


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_source_that_changes_between_two_tries_gives_no_mixed_file(rig, site, large, has_etags):
    site.files["/big"], site.break_at, site.has_etags = large, [CHUNK_BYTES + 9], has_etags
    site.after_break = lambda: site.files.update({"/big": large[::-1]})
    assert rig.imported(f"{site.url}/big").state == "succeeded"
    assert rig.contents() == {"big": large[::-1]}


def test_a_checksum_covers_both_parts_of_a_resumed_file(rig, site, large):
    site.files["/big"], site.break_at, site.has_etags = large, [CHUNK_BYTES + 9], False
    site.after_break = lambda: site.files.update({"/big": large})
    site.files["/big"] = b"x" + large[1:]
    sha256 = hashlib.sha256(large).hexdigest()
    assert rig.imported(f"{site.url}/big", sha256=sha256).reason.code == "checksum_mismatch"
    assert rig.contents() == {}
    site.break_at = [CHUNK_BYTES + 9]
    assert rig.imported(f"{site.url}/big", sha256=sha256.upper()).state == "succeeded"
    assert site.starts() == [0, CHUNK_BYTES, 0, CHUNK_BYTES]
    assert rig.contents() == {"big": large}


def test_a_file_that_fails_the_servers_digest_does_not_replace_a_good_one(rig, site):
    digest = base64.b64encode(hashlib.sha256(b"right").digest()).decode()
    site.files["/a"], site.headers["/a"] = b"wrong", {"Repr-Digest": f"sha-256=:{digest}:"}
    rig.customer.put("data", "a", b"old")
    assert rig.imported(f"{site.url}/a").reason.code == "checksum_mismatch"
    assert rig.contents() == {"a": b"old"}


def test_a_file_of_unknown_size_and_an_empty_one_arrive(rig, site):
    site.files |= {"/empty": b"", "/stream": b"abc"}
    assert rig.imported(f"{site.url}/empty").state == "succeeded"
    site.has_lengths = False
    assert rig.imported(f"{site.url}/stream").size_bytes == 3
    assert rig.contents() == {"empty": b"", "stream": b"abc"}


def test_a_source_that_stays_broken_fails_and_the_next_import_resumes(rig, site, large):
    site.files["/big"], site.break_at = large, [CHUNK_BYTES + 9]
    site.after_break = lambda: site.statuses.extend([503] * len(RETRY_PAUSES_SECONDS))
    failed = rig.imported(f"{site.url}/big")
    assert failed.reason.message == f"127.0.0.1 answered 503 for '{site.url}/big'."
    assert rig.pauses == list(RETRY_PAUSES_SECONDS)
    assert rig.imported(f"{site.url}/big").moved_bytes == len(large) - CHUNK_BYTES
    assert rig.contents() == {"big": large}


@pytest.mark.parametrize(
    ("path", "status", "code"),
    [
        ("/absent", None, "not_found"),
        ("/a", 403, "access_denied"),
        ("/a", 418, "bad_answer"),
        ("/loop", None, "bad_answer"),
        ("/to-a-file", None, "bad_answer"),
        ("/", None, "bad_name"),
        ("/a%2F..", None, "bad_name"),
        ("/huge", None, "too_large"),
    ],
)
def test_a_failure_names_its_cause(rig, site, path, status, code):
    site.files |= dict.fromkeys(["/a", "/", "/a/..", "/huge"], b"x")
    site.redirects |= {"/loop": "/loop", "/to-a-file": "file:///nonexistent"}
    site.statuses, site.has_lengths = [status] if status else [], False
    site.headers["/huge"] = {"Content-Length": 2**40}
    failed = rig.imported(site.url + path)
    assert (failed.state, failed.reason.code) == ("failed", code)
    assert rig.contents() == {}


def test_a_token_and_a_password_go_to_the_first_host_only(new_rig, site, other_site):
    rig = new_rig(site.address, other_site.address)
    site.redirects |= {"/a": "/b", "/b": f"{other_site.url}/c"}
    other_site.files["/c"] = b"x"
    rig.customer.client.set_secret("TOKEN", "hunter2\n")
    assert rig.imported(f"{site.url}/a", secrets=["TOKEN"]).state == "succeeded"
    assert rig.imported(f"https://me:p%40ss@{site.address}/a").state == "succeeded"
    logins = [asked.headers.get("authorization") for asked in site.asked + other_site.asked]
    assert logins == ["Bearer hunter2"] * 2 + ["Basic bWU6cEBzcw=="] * 2 + [None] * 2
