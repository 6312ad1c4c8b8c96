"""Any HTTP service as an endpoint: a real FastAPI app, behind scripted agents."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from gardu.protocol.access import ReplicaState
from gardu_server.access import visit
from gardu_server.serving import traffic
from gardu_server.serving.controller import Controller
from gardu_server.serving.gateway import state
from tests.support.dashboard import add_person, give_address, signed_in
from tests.support.processes import eventually, gardu
from tests.support.recovery import on_sqlite
from tests.support.sites import PAGE, PATIENT, PIECE, SiteAgent, Tab, enter, running_app, ticket_in

pytestmark = on_sqlite
WEB = "/services/web"


@pytest.fixture(scope="module")
def running():
    with running_app() as made:
        yield made


@pytest.fixture
def app(running):
    running.gate.clear()
    running.facts.clear()
    yield running
    running.gate.set()


@pytest.fixture
def world(new_world, monkeypatch):
    monkeypatch.setattr(state, "_PERIOD_SECONDS", 0.1)
    world = give_address(new_world(node_dead_seconds=86400))
    world.controller = Controller(world.platform)
    return world


@pytest.fixture
def customer(world):
    return world.customer()


def start_replicas(customer, app, name="web", **options):
    customer.world.controller.step()
    customer.world.settle()
    replicas = customer.client.endpoints.get(name).replicas
    return [SiteAgent(customer.world, replica.job_id, app, **options) for replica in replicas]


def deploy(customer, app, name="web", **spec):
    endpoint = customer.client.endpoints.create({"name": name, "command": "x"} | spec)
    return endpoint, start_replicas(customer, app, name)


def member(customer, role="member"):
    return signed_in(customer.world, add_person(customer.world, customer, role))


def socket_to(customer, path="/ws", key=None, **more):
    url = f"{customer.world.url.replace('http', 'ws')}{WEB}{path}"
    headers = {"Authorization": f"Bearer {key or customer.key}"}
    return connect(url, additional_headers=headers, max_size=None, **PATIENT, **more)


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code


def code_of(answer):
    return answer.status_code, answer.json()["code"]


def served_by(ask, *arguments, **options):
    return {ask(*arguments, **options).headers["Gardu-Replica"] for _ in range(4)}


def once_still(count):
    """A stall can only end this early, with a smaller count."""
    eventually(count)
    while True:
        before = count()
        time.sleep(0.2)
        if count() == before:
            return before


def test_a_request_arrives_as_it_was_sent_but_for_gardus_secrets(world, customer, app):
    endpoint, _ = deploy(customer, app)
    sent = {"Cookie": "gardu_session=s; own=1; __Host-gardu_session=s", "X-Own": "a"}
    sent |= {"X-Forwarded-Host": "elsewhere", "Authorization": f"Bearer {customer.key}"}
    target = "/v1/a%2Fb%20c?x=%26&x=2"
    below = customer.http.patch(WEB + target, headers=sent, content="halo").json()
    at_origin = Tab(world, endpoint.url).ask(target, sent, "PATCH", content=iter([b"ha", b"lo"]))

    for seen, url in (below, world.url), (at_origin.json(), endpoint.url):
        assert (seen["method"], seen["target"], seen["body"]) == ("PATCH", target, "halo")
        headers = seen["headers"]
        assert (headers["cookie"], headers["x-own"]) == ("own=1", "a")
        assert f"http://{headers['host']}" == f"http://{headers['x-forwarded-host']}" == url
        assert customer.key not in str(seen)
    assert below["headers"]["x-forwarded-prefix"] == WEB
    assert customer.http.head(WEB).status_code == 200
    assert customer.http.post(f"{WEB}/headers?status=503", json=[]).text == "<script>1</script>"

    def counts():
        figures = customer.client.endpoints.figures("web")
        return figures.requests, figures.errors

    eventually(lambda: counts() == (4, 1))


def test_who_may_call_it(world, customer, app):
    endpoint, _ = deploy(customer, app)
    client, stranger = customer.client, world.customer()
    client.endpoints.create({"name": "chat", "model": "debug", "min_replicas": 0})
    viewer = client.add_member("viewer", "viewer")

    def with_key(**limits):
        return world.http(client.create_key("k", **limits).api_key)

    slow = with_key(endpoint="web", requests_per_minute=1)
    assert [slow.get(WEB).status_code for _ in range(2)] == [200, 429]
    as_stranger = {"Authorization": f"Bearer {stranger.key}"}
    answers = {
        (401, "unauthenticated"): [
            world.http(None).get(WEB),
            world.http("wrong").get(WEB),
            member(customer).http.get(WEB, headers={"Accept": "*/*"}),
        ],
        (403, "forbidden"): [
            with_key(endpoint="chat").get(WEB),
            with_key(tokens_per_minute=5).get(WEB),
            with_key(member_id=viewer.id).get(WEB),
            world.admin.get(WEB),
        ],
        (404, "not_found"): [
            stranger.http.get(WEB),
            customer.http.get("/services/%00/"),
            Tab(world, endpoint.url).ask("/", as_stranger),
        ],
        (409, "not_a_service"): [customer.http.get("/services/chat/")],
    }
    for expected, found in answers.items():
        assert [code_of(answer) for answer in found] == [expected] * len(found)
    assert member(customer, "viewer").get(f"/open/{endpoint.id}").status == 403
    assert member(stranger, "owner").get(f"/open/{endpoint.id}").status == 404


def test_below_the_apis_origin_an_answer_is_never_a_page_and_leads_nowhere_else(customer, app):
    deploy(customer, app)
    dropped = ["set-cookie", "clear-site-data", "refresh", "x-accel-redirect", "alt-svc"]
    sent = [(name, "a=1") for name in dropped] + [("content-security-policy", "default-src *")]
    headers = customer.http.post(f"{WEB}/headers", json=sent).headers
    assert [name for name in dropped if name in headers] == []
    assert headers.get_list("content-security-policy")[1].startswith("sandbox;")
    assert headers["x-content-type-options"] == "nosniff"

    places = {
        "/v1/keys?a=1": f"{WEB}/v1/keys?a=1",
        "../../v1/keys": f"{WEB}/v1/keys",
        f"{customer.world.url}/v1/keys": f"{WEB}/v1/keys",
        f"{WEB}/next": f"{WEB}/next",
        "/%2e%2e/%2e%2e/v1/keys": f"{WEB}/",
        "http://%31%32%37.0.0.1/v1/keys": f"{WEB}/v1/keys",
        "http://127.1/v1/keys": f"{WEB}/v1/keys",
        "https://example.com/a": "https://example.com/a",
        "https://192.0.2.1/a": "https://192.0.2.1/a",
    }
    for place, expected in places.items():
        answer = customer.http.post(f"{WEB}/headers?status=307", json=[("location", place)])
        assert answer.headers["location"] == expected


def test_events_arrive_at_once_and_each_side_learns_when_the_other_leaves(customer, app):
    deploy(customer, app)
    with customer.http.stream("GET", f"{WEB}/events") as answer:
        assert next(answer.iter_lines()) == "data: first"
    eventually(lambda: app.facts.get("events ended"))
    with pytest.raises(httpx.RemoteProtocolError):
        customer.http.get(f"{WEB}/broken")
    app.gate.set()
    assert customer.http.get(f"{WEB}/events").text == "data: first\n\ndata: last\n\n"


def test_a_large_body_waits_for_its_reader_in_both_directions(customer, app):
    deploy(customer, app)
    pieces, sent = 320, []  # 80 MiB, which is more than all the sockets' buffers hold.
    with customer.http.stream("GET", f"{WEB}/download?pieces={pieces}") as answer:
        assert once_still(lambda: app.facts.get("written")) < pieces
        assert sum(map(len, answer.iter_raw())) == pieces * len(PIECE)

    def body():
        for _ in range(pieces):
            sent.append(1)
            yield PIECE

    with ThreadPoolExecutor() as pool:
        upload = pool.submit(customer.http.post, f"{WEB}/upload", content=body())
        sent_unread = once_still(lambda: len(sent))
        app.gate.set()
        assert (sent_unread < pieces, upload.result().json()) == (True, pieces * len(PIECE))


def test_a_websocket_keeps_its_messages_its_protocol_and_its_close_codes(customer, app):
    deploy(customer, app)
    with socket_to(customer, subprotocols=["own"]) as socket:
        assert socket.subprotocol == "own"
        for message in "é", b"\0\xff", PIECE * 12, "after a large one":
            socket.send(message)
            assert socket.recv(60) == message
        socket.send("bye")
        assert close_code(socket) == 4001
    with socket_to(customer) as socket:
        socket.close(4002)
    eventually(lambda: app.facts.get("closed with") == 4002)
    for arguments, status in (("/none",), 403), (("/ws", "wrong"), 401):
        with pytest.raises(InvalidStatus) as refused:
            socket_to(customer, *arguments)
        assert refused.value.response.status_code == status


def test_a_revoked_key_and_an_ended_sign_in_lose_what_they_have_open(world, customer, app):
    endpoint, _ = deploy(customer, app)
    key, browser = customer.client.create_key("app"), member(customer)
    http, tab = world.http(key.api_key), enter(browser, endpoint.id)
    with (
        socket_to(customer, key=key.api_key) as by_key,
        http.stream("GET", f"{WEB}/events") as events,
        tab.connect() as by_pass,
    ):
        customer.client.revoke_key(key.id)
        assert close_code(by_key) == 1008
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()
        by_pass.send("still")
        assert by_pass.recv(60) == "still"
        browser.send("/", "sign_out")
        assert close_code(by_pass) == 1008
    assert [http.get(WEB).status_code, tab.ask("/").status_code] == [401, 401]
    assert tab.ask("/", PAGE).headers["Location"].startswith(f"{world.url}/open/{endpoint.id}")


def test_a_request_wakes_it_and_an_open_websocket_is_load_until_it_has_drained(customer, app):
    world = customer.world
    endpoint, none = deploy(customer, app, min_replicas=0)
    assert none == []
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(socket_to, customer)
        eventually(lambda: world.read(traffic.loads).get(endpoint.id))
        [replica] = start_replicas(customer, app)
        with opening.result() as socket:
            eventually(lambda: world.read(traffic.loads).get(endpoint.id) == 1)
            replica.become(ReplicaState.LEAVING)
            socket.send("still")
            assert (socket.recv(60), replica.states.has_ended) == ("still", False)
            assert not replica.states.broken.is_set()
    eventually(replica.states.broken.is_set)
    eventually(lambda: endpoint.id not in world.read(traffic.loads))


def test_a_wait_for_a_command_that_does_not_listen_ends_with_what_to_check(customer, app):
    customer.client.endpoints.create({"name": "web", "command": "x", "queue_timeout": 1})
    [replica] = start_replicas(customer, app, state=ReplicaState.PAUSED)
    eventually(lambda: replica.states)
    answer = customer.http.get(WEB)
    assert (code_of(answer), answer.headers["Retry-After"]) == ((503, "queue_timeout"), "5")
    assert "does not answer /health with 200. Its command must listen" in answer.json()["detail"]


def test_a_browser_stays_with_its_replica_and_a_program_may(customer, app):
    endpoint, replicas = deploy(customer, app, min_replicas=2)
    ids = {replica.attempt_id for replica in replicas}
    eventually(lambda: served_by(customer.http.get, WEB) == ids)
    tab = enter(member(customer), endpoint.id)
    [chosen] = served_by(tab.ask, "/")
    own, other = sorted(replicas, key=lambda replica: replica.attempt_id != chosen)
    pin = {"Gardu-Replica": other.attempt_id}
    assert served_by(customer.http.get, WEB, headers=pin) == {other.attempt_id}

    with tab.connect():
        own.become(ReplicaState.LEAVING)
        eventually(lambda: served_by(customer.http.get, WEB) == {other.attempt_id})
        assert served_by(tab.ask, "/") == {chosen}
    eventually(own.states.broken.is_set)
    assert served_by(tab.ask, "/") == {other.attempt_id} == {tab.cookies["gardu_replica"]}


def test_a_request_that_no_replica_has_seen_goes_to_another(customer, app):
    _, (deaf, other) = deploy(customer, app, min_replicas=2)
    ids, pin = {deaf.attempt_id, other.attempt_id}, {"Gardu-Replica": deaf.attempt_id}
    eventually(lambda: served_by(customer.http.get, WEB) == ids)
    deaf.is_listening = False
    answer = customer.http.post(WEB, headers=pin, content="halo")
    assert (answer.json()["body"], answer.headers["Gardu-Replica"]) == ("halo", other.attempt_id)


def test_a_ticket_works_once_at_one_site_for_a_minute(world, customer, app):
    (web, _), (other, _) = deploy(customer, app), deploy(customer, app, "other")
    browser, tab, elsewhere = member(customer), Tab(world, web.url), Tab(world, other.url)
    way_in = tab.ask("/a?b=%26", PAGE).headers["Location"]
    first, late = (ticket_in(browser.send(way_in, "open")).removeprefix(web.url) for _ in range(2))

    assert code_of(elsewhere.ask(first)) == (401, "ticket_spent")
    entered = tab.ask(first)
    assert entered.headers["Refresh"] == f"0; url={web.url}/a?b=%26"
    assert entered.headers["Referrer-Policy"] == "no-referrer"
    assert code_of(tab.ask(first)) == (401, "ticket_spent")
    world.now += timedelta(seconds=61)
    assert code_of(tab.ask(late)) == (401, "ticket_spent")

    assert "gardu_" not in str(tab.ask("/", {"Authorization": f"Bearer {customer.key}"}).json())
    assert tab.ask("/", {"Authorization": "Bearer own"}).json()["headers"]["authorization"]
    assert world.http(tab.cookies["gardu_pass"]).get("/v1/wallet").status_code == 401
    for site_pass in tab.cookies["gardu_pass"], "00", "x":
        elsewhere.cookies["gardu_pass"] = site_pass
        assert elsewhere.ask("/").status_code == 401


def test_another_origins_page_has_no_use_of_a_pass_or_of_a_sign_in(world, customer, app):
    endpoint, _ = deploy(customer, app)
    browser, sibling = member(customer), endpoint.url.replace("end-", "job-")
    tab, same_site = enter(browser, endpoint.id), {"Sec-Fetch-Site": "same-site"}
    assert tab.ask("/", {"Sec-Fetch-Site": "same-origin"}, "POST").status_code == 200
    unsaid = {"Sec-Fetch-Site": None}
    assert "Use a newer one" in tab.ask("/", unsaid | PAGE).text
    for headers in same_site, unsaid, unsaid | {"Origin": sibling}, unsaid | {"Origin": "null"}:
        assert tab.ask("/", headers, "POST").status_code == 401
    assert tab.ask("/", same_site | PAGE | {"Sec-Fetch-Dest": "iframe"}).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        tab.connect(origin=sibling)
    assert tab.ask("/worker.js", {"Service-Worker": "script"}).status_code == 403

    browser.http.headers.update(same_site)
    asking = browser.get(tab.ask("/", same_site | PAGE).headers["Location"])
    assert (asking.status, ticket_in(asking)) == (200, None)
    assert (
        browser.http.get("/ui/v1/wallet", headers={"Sec-Fetch-Dest": "script"}).status_code == 401
    )


def test_a_path_that_a_redirect_may_have_chosen_waits_for_a_button(customer, app):
    endpoint, _ = deploy(customer, app)
    browser, typed = member(customer), PAGE | {"Sec-Fetch-Site": "none"}
    tab = enter(browser, endpoint.id)
    front_page, deep = (tab.ask(path, typed).headers["Location"] for path in ("/", "/run?code=1"))
    for sender in "none", "same-origin":  # The second is what follows a sign-in.
        browser.http.headers["Sec-Fetch-Site"] = sender
        assert ticket_in(browser.get(front_page))
        asking = browser.get(deep)
        assert (ticket_in(asking), "/run?code=1" in asking.text) == (None, True)
    forged = browser.send(asking, "open", _csrf="wrong")
    assert (forged.status, ticket_in(forged)) == (403, None)
    ticket = ticket_in(browser.send(asking, "open")).removeprefix(endpoint.url)
    assert tab.ask(ticket).headers["Refresh"] == f"0; url={endpoint.url}/run?code=1"


def test_an_organisation_has_only_so_many_requests_open(customer, app, monkeypatch):
    monkeypatch.setattr(visit, "_MOST_ORG_REQUESTS", 1)
    deploy(customer, app, max_in_flight=10_000)
    with socket_to(customer):
        assert code_of(customer.http.get(WEB)) == (429, "too_many_requests")
    eventually(lambda: customer.http.get(WEB).is_success)


def test_a_site_gets_only_the_cookies_that_it_has_set_itself(world, customer, app):
    endpoint, _ = deploy(customer, app)
    browser = member(customer)
    ticket = ticket_in(browser.get(f"/open/{endpoint.id}")).removeprefix(endpoint.url)
    secure = {"public_url": "https://gardu.example.com", "app_domain": "apps.example.com"}
    world.platform.settings = world.platform.settings.model_copy(update=secure)
    tab = Tab(world, customer.client.endpoints.get("web").url)
    given = tab.ask(ticket).headers["Set-Cookie"]
    assert (given.startswith("__Host-gardu_pass="), "; Secure" in given) == (True, True)

    cookies = "own=1; DOMAIN = example.com; Max-Age=5", "__Host-gardu_pass=x", "gardu_session=x"
    answer = tab.ask("/headers", (), "POST", json=[("set-cookie", one) for one in cookies])
    own, receipt, pin = answer.headers.get_list("Set-Cookie")
    assert (own, receipt.endswith("Max-Age=5")) == ("own=1; Max-Age=5", True)
    assert pin.startswith("__Host-gardu_replica=")
    tab.cookies |= {"tossed": "2", "__Host-by_script": "3"}
    assert tab.ask("/").json()["headers"]["cookie"] == "own=1; __Host-by_script=3"
    tab.cookies["own"] = "tossed"
    assert tab.ask("/").json()["headers"]["cookie"] == "__Host-by_script=3"


def test_no_host_below_the_domain_serves_the_dashboard_or_the_api(world, customer, app):
    endpoint, _ = deploy(customer, app)
    for path in "/sign-in", "/v1/wallet", "/healthz", "/static/page.js", "/openai/v1/models", WEB:
        for host in httpx.URL(endpoint.url).host.upper() + ".", "other.localhost":
            answer = customer.http.get(path, headers={"Host": host})
            if host == "other.localhost":
                assert code_of(answer) == (404, "not_found")
            else:
                assert answer.json()["target"] == f"{path}?"


def test_without_a_domain_programs_reach_it_and_people_are_told_why_not(world, customer, app):
    endpoint, _ = deploy(customer, app)
    login = {"GARDU_URL": world.url, "GARDU_API_KEY": customer.key}
    assert gardu("endpoint", "open", "web", **login).stdout == f"{endpoint.url}\n"
    world.platform.settings = world.platform.settings.model_copy(update={"app_domain": None})

    address = customer.client.endpoints.service_url("web")
    assert customer.http.get(address).json()["target"] == "/?"
    page = member(customer).get(f"/open/{endpoint.id}")
    assert (page.status, "has not set GARDU_APP_DOMAIN" in page.text) == (409, True)
    refused = gardu("endpoint", "open", "web", **login)
    assert (refused.returncode, address in refused.stderr) == (1, True)


def test_the_dashboards_form_makes_a_service_and_its_page_opens_it(customer):
    fields = {"name": "web", "command": "python app.py", "health_path": "/"}
    page = member(customer).send("/endpoints", "new", fields)
    endpoint = customer.client.endpoints.get("web")
    assert (endpoint.spec["health_path"], f"/open/{endpoint.id}" in page.links) == ("/", True)
