"""Every page, with something on it. A new page is covered as soon as it exists."""

import re
import typing

import pytest

from gardu import models
from gardu_server.billing.chart import WALLET_KINDS, Account
from gardu_server.billing.metering import summaries, usage
from gardu_server.core import months
from gardu_server.fleet.nodes import NodeState
from gardu_server.jobs.scheduling.policy.decisions import WaitReason
from gardu_server.web import labels, templating
from tests.support.dashboard import (
    HOSTILE,
    Browser,
    add_person,
    operators_link,
    paths_of,
    signed_in,
)
from tests.support.recovery import on_sqlite

# The same in both languages: loanwords, terms of art, and the names in the test's data.
SHARED_WORDS = """
gpu job node model data log loss python curl yaml url webhook sweep spot ppn pph npwp nitku nik dpp
pue qris lora qlora focus coretax meterai debit folder fabric pool runtime label menu operator rp
kwh gib kib b c w ms november nov gardu pt contoh bank inv kw umum riset tim chat eval sft lr rack
default ib leaf a h cpu sandbox bootstrap first key llama qwen mistral mixtral debug moe x bf fp int
torch deepspeed megatron nanotron nvlink infiniband pcie gb l s rtx mi jsonl v https example com
hooks english id step transfer
"""


@pytest.fixture(scope="module")
def pages(full):
    world, customer, ids = full
    both = [signed_in(world, operators_link(world, customer), name) for name in ("en", "id")]
    return {path: [browser.get(path) for browser in both] for path in paths_of(ids)}


def test_every_page_opens_with_text_kept_as_text(pages):
    for path, both in pages.items():
        for page in both:
            assert page.status == 200, path
            assert "<img src=x" not in page.answer.text, path
            assert "script-src 'self';" in page.answer.headers["Content-Security-Policy"]
            for tag, attributes in page.tags:
                assert not [name for name in attributes if name == "style" or name[:2] == "on"]
                assert tag != "style"
                assert tag != "script" or attributes["src"].startswith("/static/")
            assert all("_csrf" in form for form in page.forms if "_do" in form or "_form" in form)
    assert sum(HOSTILE in page.text for page, _ in pages.values()) > 30


@on_sqlite
def test_nothing_is_left_untranslated(pages):
    same = set()
    for english, indonesian in pages.values():
        for text, is_code in set(english.texts) & set(indonesian.texts):
            same |= (
                set(re.findall("[a-z]+", text.replace(HOSTILE, "").lower()))
                if not is_code
                else set()
            )
    assert same - set(SHARED_WORDS.split()) == set()


def test_every_code_has_its_words():
    fields = [
        model.model_fields["state"] for model in (models.Endpoint, models.Replica, models.Price)
    ]
    kinds = (
        models.JobState,
        models.Role,
        models.TopUpState,
        models.PaymentMethod,
        models.RefundState,
    )
    kinds += models.ReservationState, models.DeliveryState, models.DocumentKind, models.QuotaLimit
    codes = {
        code for kind in (*kinds, *(f.annotation for f in fields)) for code in typing.get_args(kind)
    }
    codes |= {*WALLET_KINDS, *Account, *NodeState, *models.MemoryUse.model_fields}
    codes |= {why.value[0] for why in WaitReason}
    assert [code for code in codes if labels.label(code) == code] == []


def test_every_link_and_download_works(full, pages):
    world, customer, _ = full
    browser, seen = signed_in(world, operators_link(world, customer)), {}
    for page, _ in pages.values():
        for link in page.links:
            url = page.answer.url.join(link)
            seen[re.sub(r"[a-z]+_[0-9a-f]{24}|gpu-\w\d|at=\d+|spec=.*", "", str(url))] = url
    opened = {str(page.answer.url) for page, _ in pages.values()}
    for url in (url for url in seen.values() if str(url) not in opened and not url.fragment):
        assert browser.http.get(url).status_code == 200, url


@on_sqlite
def test_every_route_that_changes_something_has_a_form(full):
    """Read from the templates, since some forms show only in some states."""
    jinja, paths = templating.environment(), full[0].http(None).get("/openapi.json").json()["paths"]
    source = "".join(jinja.loader.get_source(jinja, name)[0] for name in jinja.list_templates())
    source += "".join(file.read_text() for file in templating.STATIC.glob("*.js"))
    # These only compute, or are another way to do what a form does.
    others = "estimates", "plans", "buy-or-rent", "chunks", "download", "price", "notifications"
    for path, methods in paths.items():
        last = [step for step in path.split("/") if "{" not in step][-1]
        if set(methods) - {"get"} and not path.startswith("/v1/agent/") and last not in others:
            assert re.search(rf'/{last}["/]', source), path


@on_sqlite
@pytest.mark.parametrize("role", ["member", "billing", "viewer"])
def test_a_role_is_offered_only_what_it_may_do(full, role):
    world, customer, ids = full
    browser = signed_in(world, add_person(world, customer, role))
    opened = {path: browser.get(path) for path in paths_of(ids)}
    refused = {path.partition("?")[0] for path, page in opened.items() if page.status == 403}
    assert {path for path in opened if path.startswith("/admin") and "?" not in path} <= refused
    routes = set()
    for page in (page for page in opened.values() if page.status == 200):
        assert not refused & {link.partition("?")[0] for link in page.links}, page.path
        routes |= {form["_do"].split("/")[2] for form in page.forms if "_do" in form}
    assert (
        routes - {"keys"}
        == {
            "member": {"jobs", "endpoints", "volumes", "secrets", "quota"},
            "billing": {"top-ups", "budgets", "billing-profile", "reservations"},
            "viewer": set(),
        }[role]
    )
    forged = {"_do": "POST /v1/admin/orgs", "name": "x"}
    assert browser.send("/keys", "new", forged).status == 401
    assert browser.send("/keys", "new", forged | {"_do": "POST /v1/projects"}).status == 403


def test_another_organisation_sees_nothing_and_its_empty_pages_open(full):
    world, _, ids = full
    browser = signed_in(world, add_person(world, world.customer(0), "owner", "lain@example.com"))
    for path in (path for path in paths_of(ids) if not path.startswith("/admin")):
        page = browser.get(path)
        is_theirs = any(id_ in path for id_ in ids.values()) or path.endswith(("/chat", "/data"))
        assert (page.status, HOSTILE in page.text) == (404 if is_theirs else 200, False), path
    assert "Three steps to your first job" in browser.get("/").text
    assert browser.http.get(f"/ui/v1/jobs/{ids['job_id']}/logs").status_code == 404


@on_sqlite
def test_a_stranger_gets_the_prices_and_the_way_in(full):
    world, _, ids = full
    browser = Browser(world)
    reached = {browser.get(path).path for path in paths_of(ids)}
    assert reached == {"/sign-in", "/sign-up", "/forgot", "/pricing", "/planner", "/buy-or-rent"}
    sum_text = browser.get("/pricing?gpu_type=h200&gpus=2&hours=1,5&tier=spot").text
    assert ("Rp111.000" in sum_text, "Rp123.210 with PPN" in sum_text) == (True, True)
    assert browser.http.get("/ui/v1/wallet").status_code == 401
    assert browser.get("/no/such/page").text.count("This page cannot be opened") == 2
    assert not re.search("https?://", browser.http.get("/docs").text)


@pytest.mark.parametrize(
    "query",
    [
        "cursor=x",
        "month=13",
        "at=-1&q=%ff",
        "hours=1e999&gpus=0",
        "model=%00",
        "path=../a",
        "state=x&by=x",
    ],
)
@pytest.mark.every_case_on_postgresql
def test_an_odd_query_never_breaks_a_page(full, query):
    world, customer, ids = full
    browser = signed_in(world, operators_link(world, customer))
    picked = (
        "/jobs",
        "/pricing",
        "/planner",
        "/buy-or-rent",
        "/billing/usage",
        "/volumes/data",
        "/admin",
    )
    for path in (*picked, f"/jobs/{ids['job_id']}/log", "/endpoints/chat"):
        assert browser.get(f"{path}?{query}").status in (200, 422), path


@pytest.mark.parametrize("group_by", summaries.GROUPS)
@pytest.mark.every_case_on_postgresql
def test_the_usage_page_agrees_with_the_report(full, group_by):
    world, customer, _ = full
    month = world.read(months.this_month)
    report = world.read(usage.report, customer.org_id, month.start, month.end, group_by)
    groups = world.read(summaries.largest, customer.org_id, month, group_by, 100)
    expected = [
        (g.name or g.key, g.gpu_seconds, g.cost_idr - g.refunded_idr) for g in report.groups
    ]
    assert sorted(groups) == sorted(expected)
    days = world.read(summaries.by_day, customer.org_id, month)
    assert report.refunded_idr > 0
    assert days.spent_idr.total() == report.cost_idr - report.refunded_idr
