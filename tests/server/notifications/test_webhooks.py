"""Requests go only to this test's own servers, or to a fake transport."""

import asyncio
import json
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from gardu_server.finance import emails
from gardu_server.notifications import webhook_sender
from gardu_server.notifications.webhook_sender import Poster, Request
from gardu_server.serving.controller import Controller
from tests.support.midtrans import serving
from tests.support.money import run
from tests.support.recovery import on_sqlite

URL = "https://hooks.example.com:8443/in?k=1"
PUBLIC = "93.184.215.14"


class Receiver:
    """A fake resolver and transport."""

    def __init__(self, world=None):
        self.world, self.addresses, self.status, self.requests = world, [PUBLIC], 204, []
        self.poster = Poster(lambda _: self.addresses, httpx.MockTransport(self._answer))

    def _answer(self, request):
        self.requests.append(request)
        return httpx.Response(self.status, headers={"Location": "http://10.0.0.1/"})

    def post(self, url=URL, allowed=()):
        request = Request("msg_1", url, b"{}", ["whsec_AAAA"], datetime.now(UTC))
        return self.poster.post(request, [ip_network(network) for network in allowed])

    def drain(self):
        """Send all that is due, and return the new payloads."""
        first, sender = len(self.requests), webhook_sender.Sender(self.world.platform, self.poster)
        while True:
            count = len(self.requests)
            sender.step()
            sender.wait(30)
            if len(self.requests) == count:
                return [json.loads(request.content) for request in self.requests[first:]]

    def types(self):
        return [payload["type"] for payload in self.drain()]


@pytest.fixture
def receiver(world):
    return Receiver(world)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254"),
        *("100.100.100.200", "192.0.0.192", "168.63.129.16", "224.0.0.1", "255.255.255.255"),
        *("::1", "::", "fd00:ec2::254", "fe80::1", "fec0::1", "ff02::1", "::ffff:10.0.0.1"),
        *("::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001:0:4136:e378::1"),
    ],
)
def test_nothing_is_sent_to_a_name_that_has_a_private_address(address):
    receiver = Receiver()
    receiver.addresses = [PUBLIC, address]
    assert ("private address" in str(receiver.post().error), receiver.requests) == (True, [])


def test_a_request_goes_to_the_address_that_was_checked_and_follows_no_redirect():
    receiver = Receiver()
    receiver.status = 307
    assert receiver.post().status == 307
    [request] = receiver.requests
    assert (str(request.url), request.headers["Host"]) == (
        f"https://{PUBLIC}:8443/in?k=1",
        "hooks.example.com:8443",
    )
    assert request.extensions["sni_hostname"] == "hooks.example.com"
    receiver.addresses = ["10.0.0.7"]
    assert [
        receiver.post(allowed=[network]).status for network in ("10.0.0.0/24", "10.1.0.0/24")
    ] == [307, None]
    receiver.addresses = ["2606:2800:21f:cb07::1"]
    assert receiver.post().status == 307


def test_a_receiver_that_never_answers_is_given_up():
    async def stall(_):
        await asyncio.Event().wait()

    receiver = Receiver()
    receiver.poster = Poster(lambda _: [PUBLIC], httpx.MockTransport(stall), 0.01)
    assert str(receiver.post().error) == "No answer within 0.01 s."


def test_a_tls_alert_after_the_handshake_is_a_failed_try():
    def want_a_certificate(_):
        raise ssl.SSLError("tlsv13 alert certificate required")  # httpx passes it on as it is.

    receiver = Receiver()
    receiver.poster = Poster(lambda _: [PUBLIC], httpx.MockTransport(want_a_certificate))
    assert str(receiver.post().error) == "The connection broke: SSLError."


def test_a_url_that_cannot_be_right_is_refused_at_once(customer):
    private = [
        "localhost",
        "a.localhost.",
        "127.1",
        "0x7f000001",
        "2130706433",
        "[::1]",
        "10.0.0.1",
    ]
    wrong = [{"url": f"http://{host}/"} for host in private]
    wrong += [
        {"url": url}
        for url in (
            "ftp://example.com",
            "example.com",
            "https://a:b@example.com",
            "http://x:99999",
            "http://xn--/",
        )
    ]
    for body in [*wrong, {"url": URL, "events": ["job.done"]}]:
        assert customer.http.post("/v1/webhooks", json=body).status_code == 422, body


def test_a_real_request_verifies_with_the_reference_library_through_a_rotation(new_world):
    world = new_world(start=datetime.now(UTC), webhook_allowed_networks="127.0.0.0/8")
    hooks, seen = world.customer().client.webhooks, []

    def send():
        hooks.send_test(made.id)
        sender = webhook_sender.Sender(world.platform)
        sender.step()
        sender.wait(30)
        return seen[-1]

    with serving(lambda _, __, headers, body: seen.append((body, dict(headers))) or 200) as url:
        made = hooks.create(url)
        first = send()
        new = hooks.rotate_secret(made.id)
        both = send()
        world.now += timedelta(hours=25)
        assert len(send()[1]["webhook-signature"].split()) == 1
    assert Webhook(made.secret).verify(*first)["type"] == "webhook.test"
    assert Webhook(made.secret).verify(*both) == Webhook(new.secret).verify(*both)
    with pytest.raises(WebhookVerificationError):
        Webhook(new.secret).verify(*first)


def test_a_delivery_is_retried_logged_and_replayed(world, customer, receiver):
    hooks = customer.client.webhooks
    hook, receiver.status = hooks.create(URL).id, 500
    customer.credit(5)
    for pause_seconds in webhook_sender.PAUSES_SECONDS:
        assert receiver.types() == ["wallet.credited"]
        world.now += timedelta(seconds=pause_seconds - 1)
        assert receiver.types() == []
        world.now += timedelta(seconds=1)
    receiver.drain()
    [failed] = hooks.deliveries(hook, state="failed")
    assert [tried.status for tried in failed.tries] == [500] * 10
    receiver.status = 200
    hooks.replay(hook, failed.id)
    assert receiver.drain() == [failed.payload]
    assert {request.headers["webhook-id"] for request in receiver.requests} == {failed.id}
    assert next(hooks.deliveries(hook)).state == "delivered"

    receiver.status = 410
    for _ in range(2):
        customer.credit(5)
    assert (len(receiver.drain()), next(iter(hooks)).is_enabled) == (1, False)
    world.now += webhook_sender.KEPT + timedelta(seconds=1)
    world.write(webhook_sender.forget_old)
    assert list(hooks.deliveries(hook)) == []


@on_sqlite
def test_job_endpoint_and_wallet_events_reach_only_their_own_organisation(
    world, customer, receiver
):
    world.customer().client.webhooks.create("https://stranger.example.com/")
    customer.client.webhooks.create(URL, events=["job.*", "endpoint.*", "wallet.*"])
    customer.top_up(1_000_000)
    run(customer, 36, labels={"team": "a"})
    payloads = receiver.drain()
    assert [payload["type"] for payload in payloads] == [
        "wallet.topped_up",
        "job.started",
        "job.succeeded",
    ]
    assert (
        payloads[-1]["data"].items()
        >= {"cost_idr": 740, "exit_code": 0, "labels": {"team": "a"}}.items()
    )

    job_id = customer.start(command="polite")
    world.run_for(10, 10)
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt")
    world.settle()
    customer.cancel(job_id)
    customer.client.endpoints.create({"name": "e", "command": "x"})
    Controller(world.platform).step()
    world.settle()
    customer.client.endpoints.delete("e")
    assert receiver.types() == [
        "job.started",
        "wallet.refunded",
        "job.requeued",
        "job.cancelled",
        "endpoint.created",
        "endpoint.deleted",
    ]
    assert {request.headers["Host"] for request in receiver.requests} == {"hooks.example.com:8443"}


@on_sqlite
def test_budget_alerts_and_low_balance_warnings_come_once(world, customer, receiver):
    customer.client.webhooks.create(URL, events=["budget.alert", "wallet.low"])
    customer.billing.create_budget(100_000, alert_percents=[50, 80])
    customer.credit(148_000)
    run(customer, 1, max_runtime=600)
    limited = customer.start(max_runtime=600)
    world.go_to(world.now + timedelta(seconds=1))
    assert (customer.wallet().lasts_seconds, receiver.drain()) == (None, [])
    world.finish(limited)
    customer.start()
    payloads = []
    for _ in range(5):
        world.go_to(world.now + timedelta(seconds=1000))
        payloads += [
            p["data"].get("percent") or p["data"]["lasts_seconds"] for p in receiver.drain()
        ]
    assert payloads == [6198, 50, 80, 3198]
    assert customer.wallet().spending_idr_per_hour == 74_000


def test_a_reason_is_english_in_a_webhook_and_translated_in_mail_and_the_api(
    world, customer, receiver, capsys
):
    hook_id = customer.client.webhooks.create(URL, events=["wallet.suspended"]).id
    indonesian = {"Accept-Language": "id"}
    route = f"/v1/admin/orgs/{customer.org_id}/suspension"
    wallet = world.admin.put(route, json={"note": "Audit."}, headers=indonesian).json()
    assert wallet["suspension"]["message"] == "Admin telah menangguhkan organisasi ini. Audit."
    emails.send_due(world.platform)
    assert f"by_admin: {wallet['suspension']['message']}" in capsys.readouterr().err
    [payload] = receiver.drain()
    english = "An admin has suspended the organisation. Audit."
    assert payload["data"]["reason"] == {"code": "by_admin", "message": english}

    receiver.addresses = []
    customer.client.webhooks.send_test(hook_id)
    receiver.drain()
    deliveries = customer.http.get(f"/v1/webhooks/{hook_id}/deliveries", headers=indonesian)
    [tried] = deliveries.json()["items"][0]["tries"]
    assert tried["error"] == "Nama host tidak memiliki alamat."
