"""A real SMTP server on loopback, which keeps what it is sent."""

import email
import email.policy
from contextlib import contextmanager

from aiosmtpd.controller import Controller

from tests.support.processes import free_port


class Inbox(list):
    def __init__(self):
        self.port, self.is_full, self.readers = free_port(), False, []
        self.settings = {
            "smtp_url": f"smtp://127.0.0.1:{self.port}",
            "mail_from": "billing@example.com",
        }

    async def handle_DATA(self, server, session, envelope):
        if self.is_full:
            return "451 Try later"
        self.readers += envelope.rcpt_tos
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    @contextmanager
    def open(self, **options):
        """Until then, its port refuses connections."""
        options = {"enable_SMTPUTF8": False, "ready_timeout": 60} | options
        server = Controller(self, hostname="127.0.0.1", port=self.port, **options)
        server.start()
        try:
            yield self
        finally:
            server.stop()
