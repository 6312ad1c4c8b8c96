import socket
import socketserver
import threading
from contextlib import closing, suppress
from ipaddress import ip_interface

import pytest

from gardu import ApiError
from gardu.models import NetworkSettings
from gardu.spec.destination import Destination
from gardu_server.storage.transfers.errors import Failed
from gardu_server.storage.transfers.outbound_rules import Rules
from tests.support.file_server import FileServer
from tests.support.recovery import on_sqlite

PUBLIC = "93.184.216.34"


@pytest.mark.parametrize(
    ("addresses", "port", "allowed", "is_reached"),
    [
        ([PUBLIC], 443, None, True),
        ([PUBLIC, "10.0.0.1"], 443, None, False),
        (["127.0.0.1"], 443, None, False),
        (["::ffff:10.0.0.1"], 443, None, False),
        (["10.0.0.1"], 443, "10.0.0.0/8", True),
        (["10.0.0.1"], 443, "10.0.0.0/8:9000", False),
        (["10.0.0.1"], 443, "files.test:443", True),
        (["10.0.0.1"], 443, "other.test", False),
        (["169.254.1.1"], 443, "0.0.0.0/0", False),
        (["64:ff9b::a9fe:101"], 443, "0.0.0.0/0", False),
        (["169.254.1.1"], 443, "169.254.1.1", True),
        ([PUBLIC], 465, None, False),
        (["93.184.215.2"], 443, None, False),
        (["93.184.215.2"], 443, "93.184.215.0/24", True),
        (["93.184.215.1"], 443, "93.184.215.0/24", False),
    ],
)
def test_the_rules_are_those_of_a_job(addresses, port, allowed, is_reached):
    """Only the decision is asked for. Nothing is looked up or connected to."""
    rules = Rules(
        [Destination.parse(allowed)] if allowed else [], [ip_interface("93.184.215.1/24")]
    )
    found = []
    with suppress(Failed):
        found = rules.addresses_of(
            "https", "files.test", port, NetworkSettings(), lambda _: addresses
        )
    assert bool(found) == is_reached


def test_plain_http_is_only_for_a_place_that_the_operator_has_allowed():
    request = "http", "files.test", 80, NetworkSettings(), lambda _: [PUBLIC]
    assert Rules([Destination.parse("files.test")], []).addresses_of(*request)
    with pytest.raises(Failed, match="without HTTPS"):
        Rules([], []).addresses_of(*request)


@on_sqlite
def test_a_barred_place_is_not_reached_directly_by_name_or_by_a_redirect(rig, site, other_site):
    other_site.files["/a"] = b"private"
    site.redirects["/a"] = f"{other_site.url}/a"
    for url in (other_site.url, f"https://files.test:{other_site.port}", site.url):
        assert rig.imported(f"{url}/a").reason.code == "not_allowed"
    assert other_site.asked == []


@on_sqlite
def test_the_checked_address_is_used_and_the_name_is_verified(rig, site):
    """Only the rig's resolver knows these names, so a second lookup would find nothing."""
    site.files["/a"] = b"x"
    assert rig.imported(f"https://files.test:{site.port}/a").state == "succeeded"
    assert site.asked[0].headers["host"] == f"files.test:{site.port}"
    assert "has no address" in rig.imported(f"https://other.test:{site.port}/a").reason.message
    rig.runner = rig.new_runner(lambda _: ["127.0.0.1"])
    site.redirects["/b"] = f"https://other.test:{site.port}/a"
    failed = rig.imported(f"https://files.test:{site.port}/b")
    assert "CERTIFICATE_VERIFY_FAILED" in failed.reason.message
    assert rig.pauses == []


@on_sqlite
def test_the_workers_proxy_is_used_and_opens_no_private_address(new_rig, site, monkeypatch):
    tunnels, site.files["/a"] = [], b"x"

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Proxy(socketserver.BaseRequestHandler):
        """Whatever is asked for, it leads to the site."""

        def handle(self):
            tunnels.append(self.request.recv(2**16).split()[1])
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", site.port)) as upstream:
                threading.Thread(target=copy, args=(upstream, self.request), daemon=True).start()
                copy(self.request, upstream)

    def knows_no_name(_):
        raise socket.gaierror

    rig = new_rig()
    rig.runner = rig.new_runner(knows_no_name)
    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_address[1]}")
        assert rig.imported(f"{site.url}/a").reason.code == "not_allowed"
        assert rig.imported("https://files.test/a").state == "succeeded"
    assert tunnels == [b"files.test:443"]


@on_sqlite
def test_a_hub_without_tls_works_if_the_environment_names_it(new_rig, site, monkeypatch):
    with closing(FileServer()) as mirror:
        mirror.publish("acme/tiny", {"a": b"x"})
        monkeypatch.setenv("HF_ENDPOINT", f"{mirror.url}/")
        assert new_rig().imported("hf://acme/tiny").state == "succeeded"


@on_sqlite
def test_the_outbound_switch_stops_imports_but_not_copies(rig, site, large):
    site.files["/big"] = large
    rig.customer.put("data", "a", b"x")
    running = rig.stalled(site, f"{site.url}/big")
    rig.customer.http.put("/v1/network", json={"outbound_enabled": False}).raise_for_status()
    rig.runner.step()
    site.may_go_on.set()
    assert rig.finish(running).reason.code == "outbound_off"
    with pytest.raises(ApiError, match="outbound traffic is off"):
        rig.transfers.start_import("data", "/", f"{site.url}/big")
    assert rig.imported("data:/a", "/b").state == "succeeded"
    assert rig.contents() == {"a": b"x", "b": b"x"}


@on_sqlite
def test_the_operators_rate_applies(rig, site, large):
    site.files["/big"] = large
    rig.set_limits(max_mbit_per_s=1)
    assert rig.imported(f"{site.url}/big").state == "succeeded"
    # The rig's pauses take no time, so the last one is for nearly all of the file.
    assert len(large) * 8 / 10**6 / 2 < rig.pauses[-1] < len(large) * 8 / 10**6
