"""What the services say reaches an Indonesian page in Indonesian, around the user's own text."""

import pytest
from sqlalchemy import text

from gardu.messages import Message, lines
from gardu.protocol.agent import Condition
from tests.support.dashboard import HOSTILE, Browser, operators_link, signed_in
from tests.support.recovery import on_sqlite

pytestmark = on_sqlite


@pytest.fixture
def browser(world, customer):
    return signed_in(world, operators_link(world, customer), "id")


def fail(world, job_id, message):
    node = next(node for node in world.nodes if node.process_of(job_id))
    node.fail(job_id, code="job_failed", message=message, exit_code=1)
    world.finish(job_id)


def test_the_viewers_choice_comes_before_the_browsers(world):
    for accepted, language in ("en-GB,id;q=0.5", "en"), ("en;q=0.1,id-ID", "id"), ("fr", "id"):
        assert Browser(world, accepted).get("/sign-in").tags[0][1]["lang"] == language
    browser = Browser(world, "en")
    assert "Kata sandi" in browser.send("/sign-in", "appearance", lang="id").text
    assert "Password" in browser.send("/sign-in", "appearance", lang="en").text


def test_a_refused_form(browser):
    assert "wajib diisi" in browser.send("/secrets", "new", _secret_name="", value="a").text
    assert (
        "ambigu: koma menandai desimal"
        in browser.send("/billing", "top_up", amount_idr="1,500").text
    )
    assert "Halaman ini sudah kedaluwarsa" in browser.send("/projects", "new", _csrf="old").text
    assert "Halaman tidak ditemukan" in browser.get("/no/such/page").text


def test_a_scripts_call(browser):
    assert browser.http.get("/ui/v1/jobs/job_x").text.startswith("Job tidak ditemukan")
    assert browser.http.post("/ui/v1/volumes").text.startswith("Halaman ini sudah kedaluwarsa")


@pytest.mark.parametrize("button", [{}, {"_preview": "1"}], ids=["submitted", "previewed"])
def test_a_spec_error(browser, button):
    for line, problem in (
        ("nodes: 0", "minimal 1"),
        ("gpu_typ: cpu", "kunci tidak dikenal; apakah maksud Anda 'gpu_type'?"),
    ):
        spec = {"spec:yaml": f"command: x\n{line}"}
        assert problem in browser.send("/new-job?mode=yaml", "job", spec | button).text


def test_a_waiting_jobs_reason(browser, customer):
    customer.set_quota(max_gpus=1)
    customer.start()
    waiting_id = customer.start()
    for path in f"/jobs/{waiting_id}", "/jobs", "/admin/queue":
        assert "Menunggu kuota max_gpus tersedia." in browser.get(path).text, path


def test_a_failed_jobs_reason_and_events_keep_its_own_words(world, browser, customer):
    job_id = customer.start()
    own_words = f"is required %(name)s {{0}} {HOSTILE}"
    exited = Message("agent.exited", who="rank 3", exit_code=1)
    fail(world, job_id, lines(exited, Message("agent.last_lines", lines=[own_words])))
    page = browser.get(f"/jobs/{job_id}")
    assert "(node 0), rank 3 berakhir dengan kode 1." in page.text
    assert f"terakhirnya: {own_words}" in page.text
    assert "<img src=x" not in page.answer.text
    assert "Job dikirim." in page.text
    assert "Perintah mulai berjalan." in page.text


def test_a_reason_that_was_stored_as_english_still_shows(world, browser, customer):
    job_id = customer.start()
    fail(world, job_id, "it failed.")
    for table, column, old in (
        ("jobs", "reason_message", "Old {reason}."),
        ("job_events", "message", "Old event."),
    ):
        change = text(f"UPDATE {table} SET {column} = :old").bindparams(old=old)
        world.write(lambda tx, change=change: tx.execute(change))
        assert old in browser.get(f"/jobs/{job_id}").text


def test_a_nodes_fault(world, browser):
    node = world.nodes[0]
    node.condition = Condition(fault=Message("agent.gpu_missing", device=3))
    node.sync()
    assert "GPU 3 tidak lagi merespons" in browser.get(f"/admin/nodes/{node.name}").text


def test_the_ledgers_notes_but_not_a_persons(world, browser, customer):
    job_id = customer.start()
    world.run_for(60, 10)
    world.finish(job_id)
    browser.send(f"/admin/orgs/{customer.org_id}", "credit", amount_idr="1rb", note="Shared models")
    ledger = browser.get("/billing/ledger").text
    assert "detik-GPU cpu" in ledger
    assert "Shared models" in ledger


def test_the_planner_for_a_member_and_for_anyone(world, browser):
    for viewer in browser, Browser(world, "id"):
        page = viewer.get("/planner?model=70B&task=serve&seq_len=8192")
        assert "Menyajikan model bergaya Llama (70 miliar parameter)" in page.text
        assert "konteks 8.192 token" in page.text
