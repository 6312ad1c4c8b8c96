"""Notebooks, with the real JupyterLab."""

import json
import re
from contextlib import closing, suppress
from functools import partial

import httpx
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from gardu.spec.loading import load_endpoint
from gardu_server.core.settings import Settings
from gardu_server.identity.login.sign_in import operators_link
from gardu_server.ops.schema import open_platform
from tests.support.dashboard import Page, printed_link
from tests.support.jobs import log_of
from tests.support.processes import NO_CERTIFICATES, ROOT, eventually, gardu
from tests.support.sites import ticket_in
from tests.support.stacks import Doubled, Embedded

pytestmark = pytest.mark.timeout(600)
EXAMPLE = ROOT / "examples/web-service"
READS = "(url) => fetch(url, {credentials: 'include'}).then((r) => r.ok, () => false)"
POSTS_BLINDLY = """(url) =>
    fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(() => null)"""
CONNECTS = """(url) => new Promise((done) => Object.assign(
    new WebSocket(url), {onopen: () => done(true), onerror: () => done(false)}))"""


def start(stack, key, name, *arguments):
    command = stack.spawn(
        name, "notebook", *arguments, env={"GARDU_URL": stack.url, "GARDU_API_KEY": key}
    )
    found = command.until(lambda: re.search(r"http://\S+", command.log_file.read_text()), name)
    return command, httpx.URL(found[0])


def open_terminal(url):
    name = httpx.post(url.copy_with(path="/api/terminals"), timeout=60).json()["name"]
    way = url.copy_with(scheme="ws", path=f"/terminals/websocket/{name}")
    return connect(str(way), open_timeout=60)


def type_until(terminal, keys, text):
    terminal.send(json.dumps(["stdin", keys]))
    shown = ""
    while text not in shown:
        kind, *content = json.loads(terminal.recv(120))
        shown += content[0] if kind == "stdout" else ""


def kernels_through_each_api(stack, org_id, job_id):
    """With a ticket that the first API made, and the second took."""
    settings = Settings(database_url=stack.env["GARDU_DATABASE_URL"], data_dir=stack.data_dir)
    with closing(open_platform(settings)) as platform, platform.write() as tx:
        token = operators_link(tx, None, org_id=org_id, as_admin=True)
    first, second = stack.api_urls
    with httpx.Client(verify=NO_CERTIFICATES, timeout=120) as http:
        http.get(f"{first}/link/{token}")
        ticket = httpx.URL(ticket_in(Page(http.get(f"{first}/open/{job_id}"))))
        headers = {"Host": ticket.netloc.decode(), "Sec-Fetch-Site": "same-origin"}
        entered = http.get(second + ticket.raw_path.decode(), headers=headers)
        headers["Cookie"] = entered.headers["Set-Cookie"].partition(";")[0]

        def kernels_at(url):
            answer = http.get(f"{url}/api/kernels", headers=headers)
            return answer.status_code != 503 and answer.json()  # Until the agent has dialled it.

        return [eventually(partial(kernels_at, url)) for url in stack.api_urls]


def test_its_owner_works_in_it_through_two_apis(tmp_path, postgres, browser):
    (tmp_path / "start").mkdir()
    (tmp_path / "start/data.txt").write_text("6")
    with Doubled(tmp_path, postgres, nodes=0, has_sites=True) as stack:
        stack.join("a", runtime="sandbox")
        client = stack.customer()
        first, url = start(stack, client.key, "first", tmp_path / "start")
        [job] = client.jobs()
        assert (job.kind, job.idle_timeout, url.host) == ("notebook", 1800, "localhost")
        assert httpx.get(url.join("/api/contents")).status_code == 403
        assert url.params["token"] not in log_of(client, job)

        colleague = client.add_member("colleague", "member")
        keys = client.create_key("k", member_id=colleague.id).api_key, stack.customer().key
        for key, exit_code in zip((*keys, stack.admin_key), (3, 4, 3), strict=True):
            refused = gardu("notebook", "--job", job.id, GARDU_URL=stack.url, GARDU_API_KEY=key)
            assert (refused.returncode, refused.stdout) == (exit_code, "")

        first.stop()
        spare = client.create_key("spare")
        again, url = start(stack, spare.api_key, "again", "--job", job.id)
        tab = browser.new_page()
        tab.set_default_timeout(120_000)
        tab.goto(str(url.copy_with(host="127.0.0.1")))  # This Chromium resolves no name.
        tab.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        expect(tab.get_by_text("(ipykernel) | Idle")).to_be_visible()
        code = "n = int(open('data.txt').read()) * 7; open('answer', 'w').write(str(n)); n * 101"
        (cell := tab.locator(".jp-Cell .cm-content")).click()
        expect(cell).to_be_focused()
        tab.keyboard.type(code)
        expect(cell).to_have_text(code)
        tab.keyboard.press("Shift+Enter")
        expect(tab.locator(".jp-OutputArea-output")).to_have_text("4242")
        tab.close()
        [one], [other] = kernels_through_each_api(stack, client.org_id, job.id)
        assert one["id"] == other["id"]

        with open_terminal(url) as terminal:
            # This sandbox has no /etc/profile, so it has to ask whether one would be read.
            facts = "shopt -q login_shell; echo $?:$GARDU_JOB_ID:$(command -v python)"
            type_until(terminal, f"{facts}\r", f"1:{job.id}:/gardu/")
            type_until(terminal, "sh -c 'echo $((6 * 7))s; exec sleep 999'\r", "42s")
            type_until(terminal, "\x03", "^C")
            type_until(terminal, "echo status $?\r", "status 130")

        client.revoke_key(spare.id)
        assert again.process.wait(120) == 3
        client.cancel(job.id)
        client.wait(job.id)
        client.download(job.id, tmp_path / "work")
        assert (tmp_path / "work/answer").read_text() == "42"
        stack.assert_sound()


def test_it_opens_from_the_dashboard_on_an_origin_that_a_service_cannot_use(tmp_path, browser):
    with Embedded(tmp_path, nodes=1) as stack:
        client = stack.client(stack.credentials["demo_key"])
        job = client.submit({"kind": "notebook"})
        spec = load_endpoint(EXAMPLE / "endpoint.yaml").model_dump(exclude_unset=True)
        spec |= {"code": client.upload_code(EXAMPLE).id, "requirements": []}
        service = client.endpoints.create(spec)
        context = browser.new_context(locale="en-GB")
        context.set_default_timeout(120_000)
        dashboard = context.new_page()
        dashboard.goto(printed_link(stack, 0))

        def open_from(path):
            dashboard.goto(stack.url + path)
            with context.expect_page() as opened:
                dashboard.get_by_role("link", name="Open in the browser").click()
            return opened.value

        web = open_from("/endpoints/web")  # This starts its first replica.
        web.get_by_label("Say something").fill("halo")
        expect(web.locator("output")).to_have_text("HALO")
        lab = open_from(f"/jobs/{job.id}")
        lab.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        expect(lab.get_by_text("(ipykernel) | Idle")).to_be_visible()
        origins = [tab.evaluate("origin") for tab in (dashboard, web, lab)]
        assert (origins[:2], len(set(origins))) == ([stack.url, service.url], 3)
        assert web.evaluate("[document.cookie, document.referrer, opener]") == ["", "", None]

        kernels, events = f"{origins[2]}/api/kernels", f"ws{origins[2][4:]}/api/events/subscribe"
        wallet = f"{stack.url}/ui/v1/wallet"
        assert [tab.evaluate(READS, kernels) for tab in (lab, web)] == [True, False]
        assert [tab.evaluate(CONNECTS, events) for tab in (lab, web)] == [True, False]
        assert [tab.evaluate(READS, wallet) for tab in (dashboard, web)] == [True, False]
        web.evaluate(POSTS_BLINDLY, kernels)
        assert len(lab.evaluate("fetch('/api/kernels').then((r) => r.json())")) == 1
        web.evaluate("document.cookie = 'tossed=1; domain=localhost'")
        assert "tossed" not in lab.evaluate("document.cookie")

        with web.expect_response(lambda answer: answer.request.is_navigation_request()) as again:
            web.reload()
        assert again.value.status == 200
        web.goto(kernels)  # A browser says the same of an address that another site redirected.
        web.get_by_role("button", name="Open in the browser").click()
        web.wait_for_url(kernels)
        expect(web.get_by_text("execution_state")).to_be_visible()
        web.goto(service.url, wait_until="commit")
        expect(web.get_by_label("Say something")).to_be_visible()
        context.close()


def test_it_stops_when_idle_though_a_tab_polls_but_not_while_a_command_runs(tmp_path):
    with Embedded(tmp_path, nodes=1) as stack:
        client = stack.customer()
        command, url = start(stack, client.key, "notebook", "--idle-timeout", "10s")
        with open_terminal(url) as terminal:
            type_until(terminal, "sleep 15; echo yes > outlasted\r", "outlasted")

        def has_ended():
            with suppress(httpx.TransportError):
                httpx.get(url.copy_with(path="/api/kernels"), verify=NO_CERTIFICATES)
            return command.process.poll() is not None

        eventually(has_ended, "the idle stop")
        [job] = client.jobs()
        assert (command.process.returncode, job.state) == (0, "succeeded")
        assert "idle for 10 s" in log_of(client, job)
        assert [output.path for output in client.outputs(job.id)] == ["outlasted"]

        plain = client.wait(client.submit({"command": "true"}).id)
        refused = gardu(
            "notebook", "--job", plain.id, GARDU_URL=stack.url, GARDU_API_KEY=client.key
        )
        assert (refused.returncode, "is not a notebook" in refused.stderr) == (2, True)
