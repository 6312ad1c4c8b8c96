"""A new customer and an operator, on `gardu up` with real jobs."""

import subprocess

import pytest
from playwright.sync_api import expect

from gardu import format_idr
from tests.support.dashboard import PASSWORD, printed_link
from tests.support.money import SELLER
from tests.support.processes import program
from tests.support.stacks import Embedded

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def stack(tmp_path):
    with Embedded(tmp_path, nodes=1, **SELLER) as made:
        yield made
        made.assert_sound()


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def follow(tab, name):
    tab.get_by_role("link", name=name, exact=True).first.click()


def fill_in(tab, title, button, **fields):
    fold = tab.locator("details", has=tab.locator("summary", has_text=title)).last
    fold.locator("summary").click()
    for name, text in fields.items():
        fold.locator(f'[name="{name}"]').fill(text)
    press(fold, button)


def submit(tab, command):
    tab.goto("/new-job")
    tab.get_by_label("Command").fill(command)
    press(tab, "Submit")
    return tab.locator("#state")


def test_from_an_invitation_to_a_bill_and_a_higher_quota(stack, new_tab, tmp_path):
    operator, customer = new_tab(stack.url), new_tab(stack.url)
    operator.goto(printed_link(stack, 0))
    follow(operator, "To the operator's side")
    follow(operator, "Organisations")
    fill_in(operator, "New organisation", "Create", name="PT Baru")
    client = stack.client(operator.locator(".notice pre").inner_text())
    follow(operator, "Open it, and invite its owner")
    fill_in(operator, "Invite an owner", "Send the invitation", email="baru@example.com")

    customer.goto(printed_link(stack, 1))
    customer.get_by_label("Your name").fill("Pemilik")
    customer.get_by_label("Password").fill(PASSWORD)
    press(customer, "Continue")
    press(customer, "Sign out")
    customer.get_by_label("Email").fill("baru@example.com")
    customer.get_by_label("Password").fill(PASSWORD)
    press(customer, "Sign in")
    expect(customer.get_by_text("Three steps to your first job")).to_be_visible()

    follow(customer, "Top up")
    customer.get_by_label("Amount").fill("1,5jt")
    press(customer, "Continue")
    expect(customer.get_by_text("Transfer Rp1.665.000")).to_be_visible()
    follow(operator, "Payments")
    fill_in(operator, "Confirm", "It has arrived")
    expect(customer.get_by_text("The money is in your wallet")).to_be_visible()
    with customer.expect_download() as download:
        follow(customer, "Download the invoice")
    assert download.value.path().read_bytes().startswith(b"%PDF")

    follow(operator, "Quotas")
    limits = operator.get_by_role("region", name="PT Baru")
    limits.get_by_label("GPUs at once").first.fill("1")
    press(limits, "Save")
    expect(operator.get_by_text("Done.")).to_be_attached()

    go_on = tmp_path / "go_on"
    step = """echo '{"step": 1, "loss": 2.5}' >> $GARDU_PROGRESS_FILE"""
    wait = f"until [ -e {go_on} ]; do sleep 0.1; done"
    state = submit(customer, f"echo first; {step}; {wait}; echo '<b>last</b>'")
    expect(customer.locator("#log")).to_contain_text("first")
    expect(customer.get_by_role("img", name="Loss")).to_be_visible()
    job_id = customer.url.split("/")[-1]

    other_tab = customer.context.new_page()
    waiting = submit(other_tab, "echo second")
    expect(waiting).to_contain_text("Waiting for room under the quota max_gpus.")
    asking = customer.context.new_page()
    asking.goto("/quota")
    fill_in(asking, "Ask for more", "Send the request", value="2", reason="Dua sekaligus")
    expect(asking.locator("#requests")).to_contain_text("Pending")
    operator.reload()
    operator.get_by_label("Note to the customer").fill("Silakan")
    press(operator, "Approve")
    expect(asking.locator("#requests")).to_contain_text("Silakan")
    expect(other_tab.locator("#log")).to_contain_text("second")

    go_on.touch()
    expect(customer.locator("#log")).to_have_text("first\n<b>last</b>\n")
    expect(state).to_contain_text("Succeeded")
    job = client.job(job_id)
    worked_out = f"{job.gpu_seconds} GPU-seconds × Rp74.000 ÷ 3600"
    expect(customer.get_by_role("row", name=worked_out)).to_contain_text(format_idr(job.cost_idr))


def test_uploads_and_the_live_estimate(stack, new_tab, tmp_path):
    name = f"données/{'n' * 120}.txt"
    for path in "kode/a.txt", f"kode/{name}", "kode/.env":
        (file := tmp_path / path).parent.mkdir(exist_ok=True)
        file.write_text(f"isi {len(path)}\n")
    (tmp_path / "kode/.gitignore").write_text(".env\n*.txt\n")
    for arguments in ["init", "-q"], ["add", "--force", "a.txt", "données"]:
        subprocess.run([program("git", "git"), *arguments], cwd=tmp_path / "kode", check=True)
    (tmp_path / "a.txt").write_text("isi lain\n")
    (tmp_path / "b.txt").write_text("kedua\n")
    tab, questions = new_tab(stack.url), []
    tab.on("dialog", lambda dialog: questions.append(dialog.message))
    tab.goto(printed_link(stack, 0))
    follow(tab, "Volumes")
    fill_in(tab, "New volume", "Create", name="data")
    expect(tab.get_by_label("Upload files")).to_be_attached()
    tab.wait_for_load_state()  # Its script comes after the page.
    tab.get_by_label("Upload files").set_input_files(tmp_path / "a.txt")
    expect(tab.get_by_role("row", name="a.txt")).to_contain_text("9 B")
    tab.wait_for_load_state()
    tab.evaluate("window.confirm = () => false; null")
    tab.get_by_label("Upload files").set_input_files(tmp_path / "kode/a.txt")
    expect(tab.get_by_text("Not replaced: a.txt")).to_be_visible()
    tab.reload()
    expect(tab.get_by_role("row", name="a.txt")).to_contain_text("9 B")
    tab.get_by_label("Upload files").set_input_files(tmp_path / "kode/a.txt")
    expect(tab.get_by_role("row", name="a.txt")).to_contain_text("7 B")
    assert questions == ["'a.txt' is there already. Replace it?"]

    tab.goto("/new-job")
    tab.get_by_label("GPUs on each node").fill("2")
    expect(tab.locator("#preview")).to_contain_text("Rp148.000 an hour")
    tab.get_by_label("Choose a folder").set_input_files(tmp_path / "kode")
    expect(tab.get_by_text("Files uploaded: 3. Left out: .env")).to_be_visible()
    tab.get_by_label("Choose files").set_input_files(tmp_path / "b.txt")
    expect(tab.get_by_text("Added to the earlier upload: 1")).to_be_visible()
    tab.get_by_text("More options").click()
    tab.get_by_label("Volumes").fill("data")
    command = "cat données/* $GARDU_VOLUME_DATA/a.txt b.txt; cp a.txt $GARDU_OUTPUT_DIR"
    command += "; test ! -e .env"
    tab.get_by_label("Command").fill(command)
    press(tab, "Submit")
    expect(tab.locator("#state")).to_contain_text("Succeeded")
    expect(tab.locator("#log")).to_contain_text(f"isi {len(name) + 5}\nisi 10\nkedua")
    with tab.expect_download() as download:
        follow(tab, "a.txt")
    assert download.value.path().read_text() == "isi 10\n"
    tab.get_by_label("Search the log").fill("ISI 10")
    press(tab, "Search")
    expect(tab.locator(".matches")).to_have_text("isi 10")


def test_the_playground_talks_to_a_real_model(stack, new_tab):
    tab = new_tab(stack.url)
    tab.goto(printed_link(stack, 0))
    follow(tab, "Endpoints")
    fill_in(tab, "New endpoint", "Create", name="chat", model="debug", min_replicas="1")
    expect(tab.locator("#state h1 + p")).to_contain_text("Ready", timeout=400_000)
    tab.get_by_label("Most tokens").fill("16")
    for count in 1, 2:
        tab.get_by_label("Message").fill("<i>Halo</i>")
        press(tab, "Send")
        expect(tab.get_by_role("button", name="Send")).to_be_enabled()
        expect(tab.locator(".talk .assistant:not(:empty)")).to_have_count(count)
    expect(tab.locator(".talk .user").first).to_have_text("<i>Halo</i>")
    expect(tab.get_by_role("img", name="Requests")).to_be_visible()
    press(tab, "Delete")
    expect(tab.get_by_text("There are no endpoints yet.")).to_be_visible()
