"""From a top-up to the invoice, through the CLI, with real processes."""

import json

from standardwebhooks import Webhook

from tests.support.midtrans import SERVER_KEY, Midtrans, serving
from tests.support.money import SELLER
from tests.support.processes import eventually, gardu
from tests.support.stacks import Embedded


def test_money_comes_in_and_documents_go_out(tmp_path):
    midtrans, received = Midtrans(), []
    with (
        serving(midtrans.answer) as gateway_url,
        serving(
            lambda _, __, headers, body: received.append((body, dict(headers))) or 204
        ) as hook_url,
        Embedded(
            tmp_path,
            nodes=1,
            **SELLER,
            midtrans_server_key=SERVER_KEY,
            midtrans_environment=gateway_url,
            webhook_allowed_networks="127.0.0.1",
        ) as stack,
    ):
        customer = stack.customer(1)

        def cli(line, key=customer.key):
            key = stack.admin_key if line.startswith("admin") else key
            done = gardu(*line.split(), cwd=tmp_path, GARDU_URL=stack.url, GARDU_API_KEY=key)
            assert done.returncode == 0, done.stderr
            return " ".join(done.stdout.split())

        secret = cli(f"webhook create {hook_url} --events job.failed,wallet.topped_up")
        assert "0013121660091000000000" in cli(
            "billing profile --npwp 01.312.166.0-091.000 --language en"
        )
        assert "Pay at https://pay.example.com/" in cli("top-up create 500rb --method qris")
        shown = cli("top-up create 1jt --method bank-transfer")
        assert "Transfer Rp1.110.000 to Bank Contoh" in shown
        top_up_id = shown.split()[1].rstrip(",")
        assert top_up_id in cli("admin top-up ls")
        assert "paid" in cli(f"admin top-up confirm {top_up_id} --received 1.090.000")
        assert "50% 90% yes" in cli("budget set 100rb --project default --alerts 50,90 --hard-stop")
        assert "12.5%" in cli(f"admin terms {customer.org_id} --discount 12,5")
        job = customer.wait(customer.submit({"command": "exit 3"}).id, timeout_seconds=60)

        eventually(lambda: len(received) == 2, "webhooks")
        events = [Webhook(secret).verify(*request) for request in received]
        assert [event["type"] for event in events] == ["wallet.topped_up", "job.failed"]
        console = stack.services["up"].log_file
        eventually(lambda: f"gardu logs {job.id}" in console.read_text(), "the printed email")
        assert "Attached: KW-" in console.read_text()

        number = next(customer.billing.documents(kind="invoice")).number
        for line in (f"billing pdf {number}", "billing export focus", "admin export coretax"):
            assert (tmp_path / cli(line)).stat().st_size > 500
        assert cli("billing export usage -o new/").startswith("new/usage-")
        for wrong in ("starts_at=2028-01-01", "--from=2028-01-01"):
            done = gardu("admin", "tax", wrong, GARDU_URL=stack.url, GARDU_API_KEY=stack.admin_key)
            assert (done.returncode, "--from" in done.stderr) == (2, True), done.stderr
        assert "ppn_percent 12 13" in cli("admin tax ppn_percent=13")
        assert (
            json.loads(cli("billing statement --json"))["closing_balance_idr"]
            == 1_000_001 - job.cost_idr
        )
        assert "ppn owed Rp110.000 pph23 withheld Rp20.000" in cli("admin finance")
        stack.assert_sound()
