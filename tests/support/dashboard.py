"""The dashboard without a browser, and a world with something on every page."""

import math
import re
import threading
from collections import Counter
from datetime import timedelta
from html.parser import HTMLParser

from gardu.protocol.agent import GpuSample
from gardu_server.billing import prices
from gardu_server.finance.invoicing import statements
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.identity import accounts, users
from gardu_server.identity.login import links, passwords
from gardu_server.identity.login import sign_in as signing_in
from gardu_server.identity.permissions import SYSTEM
from gardu_server.jobs.schedules import firing
from gardu_server.serving import metrics
from gardu_server.serving.controller import Controller
from gardu_server.web import routing, site
from tests.support.money import SELLER, wib
from tests.support.processes import eventually
from tests.support.world import Node, World

PASSWORD = "kopi tubruk panas"
PATIENT = {"hold_seconds": "3h", "node_dead_seconds": 86400}
HOSTILE = '<img src=x onerror=alert(1)>"{{7*7}}'


class Page(HTMLParser):
    """Its forms as a browser would send them, its links, and its text outside code."""

    def __init__(self, answer):
        super().__init__()
        self.answer, self.status, self.path = answer, answer.status_code, answer.url.path
        self.forms, self.links, self.texts, self.tags = [], [], [], []
        self._field, self._in_code = None, 0
        self.feed(answer.text)

    @property
    def text(self):
        return " ".join(" ".join(text for text, _ in self.texts).split())

    def form(self, name):
        """By its name, or by a part of its route."""
        named = [form for form in self.forms if form.get("_form") == name]
        return (named or [form for form in self.forms if name in form.get("_do", "")])[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, found := dict(attributes)))
        self._in_code += tag in ("code", "pre", "textarea", "time")
        name = found.get("name")
        self.texts += [(found[k], False) for k in ("aria-label", "data-confirm") if k in found]
        if tag == "form":
            self.forms.append({"@": found.get("action")})
        elif tag == "a":
            self.links.append(found["href"])
        elif tag == "input" and name and (found["type"] != "checkbox" or "checked" in found):
            self.forms[-1][name] = found.get("value", "")
        elif tag in ("select", "textarea"):
            self._field = name
        elif (
            tag == "option"
            and self._field
            and (self._field not in self.forms[-1] or "selected" in found)
        ):
            self.forms[-1][self._field] = found["value"]

    def handle_endtag(self, tag):
        self._in_code -= tag in ("code", "pre", "textarea", "time")
        self._field = None if tag in ("select", "textarea") else self._field

    def handle_data(self, data):
        if self._field and self.tags[-1][0] == "textarea":
            self.forms[-1][self._field] = data.removeprefix("\n")
        self.texts += [(data.strip(), bool(self._in_code))] if data.strip() else []


class Browser:
    def __init__(self, world, language="en"):
        self.world, self.http = world, world.http(None)
        self.http.follow_redirects = True
        self.http.headers.update({"Accept-Language": language, "Accept": "text/html"})

    def get(self, path):
        return Page(self.http.get(path))

    def send(self, page, form, fields=(), **more):
        page = self.get(page) if isinstance(page, str) else page
        data = page.form(form) | dict(fields) | more
        return Page(self.http.post(data.pop("@") or page.answer.url, data=data))

    def sign_in(self, email, password=PASSWORD):
        return self.send("/sign-in", "password", email=email, password=password)


def give_address(world):
    addresses = {"public_url": world.url, "app_domain": "localhost"}
    world.platform.settings = world.platform.settings.model_copy(update=addresses)
    return world


def operators_link(world, customer=None):
    org_id = customer and customer.org_id
    return f"/link/{world.write(signing_in.operators_link, None, org_id=org_id, as_admin=True)}"


def add_person(world, customer, role, email=None, password_hash=None):
    def add(tx):
        person = users.find_or_add(tx, email or f"{role}@example.com", role.title())
        member = accounts.add_member(tx, customer.caller, person.name, role, person.email)
        users.join(tx, person, member.id)
        if password_hash:
            passwords.credential_to_change(tx, person.id).password_hash = password_hash
        return signing_in.operators_link(tx, person.email, as_admin=False)

    return f"/link/{world.write(add)}"


def signed_in(world, link, language="en"):
    browser = Browser(world, language)
    assert browser.get(link).status == 200
    return browser


def printed_link(stack, number):
    console = stack.services["up"].log_file
    return eventually(lambda: re.findall(r"http\S+/link/\w+", console.read_text())[number:])[0]


def printed_links(capfd, site=r"http://\S+"):
    """Those of the emails that the console got since the last look."""
    for thread in threading.enumerate():
        if thread.name == links.FIRST_TRY_THREAD:
            thread.join()
    return re.findall(rf"{site}(/link/\w+)", capfd.readouterr().err)


def paths_of(ids=None):
    """Every page that can simply be opened. Without `ids`, those that need no object."""
    site.load_pages()
    skipped = "/link/{token}", "/sso", "/sso/callback", "/preferences", "/sign-in/code"
    skipped += ("/open/{site_id}",)
    paths = [page.path for page in routing.PAGES if page.path not in skipped]
    if ids is None:
        return [path for path in paths if "{" not in path]
    more = ["/planner?model=llama-3.1-70b&task=lora&tokens=2e9", "/planner?model=7B&task=serve"]
    more += ["/planner?model=llama-3.1-405b&gpus=8", "/jobs/{job_id}/log?q=LOSS"]
    more += [f"/new-job?mode={mode}" for mode in ("pretrain", "finetune", "batch-infer", "yaml")]
    more += [
        "/admin/fleet?by=heat",
        "/admin/fleet?by=health",
        "/jobs/{waiting_id}",
        "/jobs/{done_id}",
    ]
    owners = {"/endpoints/": "chat", "/volumes/": "data", "/admin/nodes/": "gpu-a0"}
    return [
        path.format(
            name=next((n for start, n in owners.items() if path.startswith(start)), ""), **ids
        )
        for path in paths + more
    ]


def furnish(world, text="Laboratorium Contoh"):
    """`text` stands wherever a customer can choose the words. Nodes and readings are made up."""
    world.write(prices.set_price, SYSTEM, "h200", 74_000)
    for leaf, number in ((leaf, number) for leaf in "ab" for number in range(4)):
        place = {"fabric": "ib", "leaf": f"leaf-{leaf}"}
        world.nodes.append(Node(world, f"gpu-{leaf}{number}", 8, "h200", **place))
    customer = world.customer(20_000_000, text)
    http, admin, org = customer.http, world.admin, f"/v1/admin/orgs/{customer.org_id}"

    def made(client, route, method="POST", **body):
        return client.request(method, route, json=body).raise_for_status().json()

    customer.top_up(150_000_000)
    made(http, "/v1/projects", name="riset")
    made(http, "/v1/secrets/HF_TOKEN", "PUT", value="hunter2")
    made(http, "/v1/budgets", amount_idr=40_000_000, project="riset")
    made(http, "/v1/keys", name=text)
    hook = made(http, "/v1/webhooks", url="https://example.com/hooks/gardu", events="job.failed")
    customer.volumes.create("data")
    customer.put("data", f"{text}.jsonl", "{}")
    customer.volumes.snapshot("data", "v1")
    spec = {"gpu_type": "h200", "gpus_per_node": 8, "project": "riset", "labels": {"tim": text}}
    schedule_id = _schedule(world, customer, text, spec)
    for day in range(13):
        done_id = customer.start(name=f"sft-{day}", nodes=1 + day * 7 % 3, **spec)
        world.run_for(1800 * (2 + day * 5 % 4), 1800)
        if day == 5:
            admin.post(f"/v1/admin/jobs/{done_id}/preempt")
            world.run_for(120, 30)
        if day in (7, 12):
            failure = {
                "code": "job_failed",
                "message": "rank 3 exited with code 1.",
                "exit_code": 1,
            }
            next(n for n in world.nodes if n.process_of(done_id)).fail(done_id, **failure)
        world.finish(done_id)
        world.go_to(world.now + timedelta(hours=44 if day < 12 else 1))
    statements.close_due(world.platform)
    job_id = _train(world, customer, text, spec)
    endpoint = made(http, "/v1/endpoints", name="chat", command="x", gpu_type="h200")
    Controller(world.platform).step()
    world.settle()
    for minute in range(40):
        counts = {"requests": 30 + minute * 7 % 11, "output_tokens": 9000 + minute * 977 % 2000}
        counts[metrics.first_token_bucket(0.2 + minute % 3 / 10)] = 30
        world.write(metrics.add, endpoint["id"], Counter(counts))
        world.now += timedelta(minutes=1)
    world.run_for(1)
    prices_idr = {"input_price_idr_per_million": 2000, "output_price_idr_per_million": 8000}
    made(admin, "/v1/admin/shared-models/umum", "PUT", endpoint_id=endpoint["id"], **prices_idr)
    sweep = _sweep(world, customer, text, spec)
    customer.set_quota(max_gpus=20, max_gpu_hours_per_month=2000)
    made(admin, f"{org}/quota/shares", "PUT", gpu_type="h200", max_gpus=24)
    waiting_id = customer.start(name="eval-1", **spec)
    made(http, "/v1/quota/requests", value=32, reason=text)
    made(admin, f"{org}/reservations", price_idr="9jt", duration="1d", gpu_type="h200", note=text)
    made(
        admin,
        "/v1/admin/pools/rack-a",
        "PUT",
        name="rack-a",
        provider="manual",
        gpu_type="h200",
        gpus_per_node=8,
    )
    made(admin, "/v1/admin/nodes/gpu-b3/cordon")
    top_up = made(http, "/v1/top-ups", amount_idr="25jt")
    world.settle()
    _read_gpus(world, job_id)
    ids = {"job_id": job_id, "done_id": done_id, "waiting_id": waiting_id, "sweep_id": sweep.id}
    return customer, ids | {
        "schedule_id": schedule_id,
        "webhook_id": hook["id"],
        "top_up_id": top_up["id"],
        "org_id": customer.org_id,
    }


def _schedule(world, customer, text, spec):
    """With a run that was cancelled, and one that was skipped."""
    schedule_id = customer.submit(name=text, schedule="* * * * *", **spec)
    for _ in range(2):
        world.now += timedelta(minutes=1)
        firing.fire_due(world.platform)
    customer.cancel(list(customer.client.schedules.runs(schedule_id))[-1].job_id)
    customer.submit(name=text, schedule="0 2 1 JUL *", **spec)
    return schedule_id


def _sweep(world, customer, text, spec):
    """One trial has ended, one runs, and one waits."""
    grid = {"grid": {"LR": [1, 2, 3], "NOTE": [text]}, "max_concurrent": 1}
    own = {"name": "lr-1", "command": "x", "gpus_per_node": 1, "sweep": grid}
    sweep = customer.client.submit_sweep(spec | own)
    world.settle()
    for rate, job_id in enumerate(sweep.job_ids[:2], 1):
        node = next(node for node in world.nodes if node.process_of(job_id))
        losses = {step: 1 + math.exp(-rate * step / 30) for step in range(100)}
        node.measure(job_id, {"loss": losses, text: {1: rate * 0.3}})
        if rate == 1:
            world.finish(job_id)
    return sweep


def _train(world, customer, text, spec):
    job_id = customer.start(
        name=text, nodes=2, command="torchrun train.py", hang_timeout="2h", **spec
    )
    node = next(node for node in world.nodes if node.process_of(job_id))
    curve = [
        (s, 0.9 + 2 * math.exp(-s / 250) + s * 7 % 5 / 90, 41000 + s * 13 % 900)
        for s in range(10, 1210, 10)
    ]
    node.process_of(job_id).report.progress = {"step": 1200}
    losses, speeds = {s: loss for s, loss, _ in curve}, {s: speed for s, _, speed in curve}
    node.measure(job_id, {"loss": losses, "tokens_per_s": speeds, text: {10: 0.2, 1200: 0.7}})
    node.print(
        job_id, "".join(f"step {s}  loss {loss:.4f}\n" for s, loss, _ in curve) + f"{text}\n"
    )
    world.run_for(60, 20)
    node.step(job_id)
    return job_id


def _read_gpus(world, job_id):
    for number, node in enumerate(world.nodes):
        process = node.process_of(job_id)
        attempt_id = process and process.assignment.attempt_id
        samples = [
            GpuSample(
                device=device,
                attempt_id=attempt_id,
                age_ms=60_000 * age,
                seconds=60,
                utilisation_percent=96 - age * 7 % 9 if process else 0,
                temperature_c=(64 + 3 * device - age % 3 if process else 36) + number,
                energy_joules=60 * (640 - age * 11 % 40 if process else 80),
            )
            for age in range(40 if process else 1)
            for device in range(8)
        ]
        owners = (
            {attempt_id: telemetry.Owner(job_id, process.assignment.node_rank)} if process else {}
        )
        world.write(telemetry.record, node.name, samples, owners)


def furnished(text="Laboratorium Contoh", **settings):
    world = give_address(World(nodes=0, start=wib(2026, 11, 28), **PATIENT, **SELLER, **settings))
    return world, *furnish(world, text)
