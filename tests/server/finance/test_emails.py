"""Emails for events. They go only to this test's own SMTP server."""

import ssl
import subprocess
from datetime import timedelta
from email.message import EmailMessage

import pytest
from aiosmtpd.smtp import AuthResult

from gardu_server.core import smtp
from gardu_server.core.settings import Settings
from gardu_server.finance import emails
from gardu_server.identity import accounts
from gardu_server.notifications import events
from tests.support.money import SELLER, run, wib
from tests.support.recovery import on_sqlite
from tests.support.smtp import Inbox


@pytest.fixture
def inbox():
    with Inbox().open() as found:
        yield found


def test_emails_go_by_smtp_to_the_right_people_in_their_language(new_world, inbox):
    world = new_world(
        **SELLER, smtp_url=f"smtp://127.0.0.1:{inbox.port}", mail_from="billing@example.com"
    )
    customer = world.customer(0)
    customer.client.add_member("Second owner", "owner", email="owner@example.com")
    customer.client.add_member("Viewer", "viewer", email="viewer@example.com")
    customer.billing.set_profile(email="ap@example.com")

    def sent():
        inbox.clear()
        emails.send_due(world.platform)
        return [(message["To"], message["Subject"]) for message in inbox]

    customer.top_up(100_000)
    inbox.is_full = True
    assert sent() == []
    inbox.is_full = False
    world.now += timedelta(minutes=1)
    assert sent() == [("owner@example.com, ap@example.com", "Faktur INV/2027/000001 lunas")]
    attached = {part.get_filename(): part.get_content()[:4] for part in inbox[0].iter_attachments()}
    assert attached == {"INV-2027-000001.pdf": b"%PDF", "KW-2027-000001.pdf": b"%PDF"}

    customer.billing.set_profile(language="en")
    job_id = customer.start(name="=?utf-8?q?=0D=0ABcc:_x@example.com?= {id}", command="polite")
    world.go_to(world.now + timedelta(seconds=36))
    world.admin.post(f"/v1/admin/jobs/{job_id}/preempt")
    world.settle()
    world.run_for(20, 10)
    world.finish(job_id, 1)
    subjects = [subject for _, subject in sent()]
    assert subjects[:2] == [
        "Your funds last about 1 hour 20 minutes more",
        "Rp740 was refunded to your wallet",
    ]
    assert (subjects[2].endswith("{id} failed"), inbox[2]["Bcc"], len(subjects)) == (True, None, 3)

    customer.set_terms(credit_limit_idr=10**6)
    run(customer, 7200)
    world.go_to(wib(2027, 2, 1, 1))
    world.go_to(wib(2027, 3, 4))
    assert [subject for _, subject in sent()] == [
        "Invoice INV/2027/000002",
        "Statement for January 2027",
        "Invoice INV/2027/000002 is overdue",
    ]


def test_one_address_that_cannot_be_used_keeps_no_email_from_the_others(new_world, inbox):
    world = new_world(smtp_url=f"smtp://127.0.0.1:{inbox.port}", mail_from="billing@example.com")
    customer = world.customer(0)
    for address in (
        "owner@example.com",
        "andré@example.com",
        "=?utf-8?q?a=0D=0Ab?=@example.com",
        "=?utf-8?q?a=2C_stranger?=@example.com",
        "a@.example.com",
        "a@bücher.example",
    ):
        world.write(accounts.add_member, customer.caller, address, "billing", address)
    customer.top_up(1000)
    emails.send_due(world.platform)
    assert [message["To"] for message in inbox] == ["owner@example.com, a@xn--bcher-kva.example"]


def test_an_address_outside_ascii_is_written_to_where_the_server_can(new_world):
    with Inbox().open(enable_SMTPUTF8=True) as inbox:
        world = new_world(**inbox.settings)
        customer = world.customer(0)
        world.write(accounts.add_member, customer.caller, "André", "billing", "andré@example.com")
        customer.top_up(1000)
        emails.send_due(world.platform)
    assert inbox.readers == ["andré@example.com"]


@pytest.mark.parametrize("scheme", ["smtps", "smtp+starttls"])
def test_mail_goes_over_tls_with_its_password(scheme, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mail -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    logins, message = [], EmailMessage()
    message["From"], message["To"] = "billing@example.com", "owner@example.com"

    def authenticator(server, session, envelope, mechanism, given):
        logins.append(tuple(given))
        return AuthResult(success=True)

    tls = {"ssl_context": context, "auth_require_tls": False}
    tls = tls if scheme == "smtps" else {"tls_context": context}
    with Inbox().open(authenticator=authenticator, **tls) as inbox:
        url = f"{scheme}://me:p%40ss@127.0.0.1:{inbox.port}"
        settings = Settings(**inbox.settings | {"smtp_url": url})
        with pytest.raises(ssl.SSLCertVerificationError):
            smtp.send(settings, message)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        smtp.send(settings, message)
    assert (logins, inbox.readers) == ([(b"me", b"p@ss")], ["owner@example.com"])


@on_sqlite
def test_with_no_smtp_mail_is_printed_and_a_flood_of_failures_is_capped(world, capsys):
    customer = world.customer()
    for _ in range(events.MAX_MAILS_PER_HOUR + 2):
        world.finish(customer.start(name="latih"), 1)
    emails.send_due(world.platform)
    _, *printed = capsys.readouterr().err.split(": Job latih gagal")
    warns = ["dibatasi per jam" in text for text in printed]
    assert warns == [False] * (events.MAX_MAILS_PER_HOUR - 1) + [True]
