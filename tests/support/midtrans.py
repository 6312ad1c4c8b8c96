"""A stand-in for Midtrans Snap and its status API, written from their documentation."""

import base64
import hashlib
import json
import re
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SERVER_KEY = "example-server-key"
_CODES = {"pending": "201", "deny": "202", "failure": "202", "expire": "407"}


@contextmanager
def serving(answer):
    """`answer(method, path, headers, body)` gives a status, or a status and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(self.command, self.path, self.headers, body)
            status, data = reply if isinstance(reply, tuple) else (reply, {})
            content = json.dumps(data).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Midtrans:
    def __init__(self):
        self.orders, self.transactions = {}, {}
        self.is_down = False
        self.after_reading = None  # Runs once, between reading a status and answering with it.

    def answer(self, method, path, headers, body):
        if self.is_down:
            return 500, {"status_code": "500", "status_message": "Sorry, an internal error."}
        if (
            headers["Authorization"]
            != "Basic " + base64.b64encode(f"{SERVER_KEY}:".encode()).decode()
        ):
            return 401, {"status_code": "401", "error_messages": ["Access denied"]}
        if (method, path) == ("POST", "/snap/v1/transactions"):
            return self._order(json.loads(body))
        id_ = re.fullmatch(r"/v2/([^/]+)/status", path)[1]
        tries = [
            t for t in self.transactions.values() if id_ in (t["order_id"], t["transaction_id"])
        ]
        if not tries:
            return 200, {"status_code": "404", "status_message": "Transaction doesn't exist."}
        reply = self.notification(tries[-1]["transaction_id"])
        meanwhile, self.after_reading = self.after_reading, None
        if meanwhile:
            meanwhile()
        return 200, reply

    def _order(self, order):
        order_id, gross = (order["transaction_details"][k] for k in ("order_id", "gross_amount"))
        items = sum(item["price"] * item["quantity"] for item in order["item_details"])
        faults = {
            "order_id is invalid": not re.fullmatch(r"[\w~.-]{1,50}", order_id),
            "order_id has already been taken": any(
                t["order_id"] == order_id for t in self.transactions.values()
            ),
            "gross_amount is not the sum of item_details": type(gross) is not int or gross != items,
            "start_time is invalid": not re.fullmatch(
                r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \+0700", order["expiry"]["start_time"]
            ),
        }
        if any(faults.values()):
            return 400, {"error_messages": [text for text, is_so in faults.items() if is_so]}
        self.orders[order_id], token = order, str(uuid.uuid4())
        return 201, {
            "token": token,
            "redirect_url": f"https://pay.example.com/snap/v2/vtweb/{token}",
        }

    def attempt(self, order_id, status="settlement", **more):
        """The customer picks a method. Return the transaction's id."""
        transaction_id = str(uuid.uuid4())
        gross = self.orders[order_id]["transaction_details"]["gross_amount"]
        known = {"order_id": order_id, "transaction_id": transaction_id, "currency": "IDR"}
        self.transactions[transaction_id] = known | {"gross_amount": f"{gross}.00"}
        self.move(transaction_id, status, **more)
        return transaction_id

    def move(self, transaction_id, status, **more):
        state = {"transaction_status": status, "status_code": _CODES.get(status, "200")}
        self.transactions[transaction_id] |= state | more

    def notification(self, transaction_id):
        now = self.transactions[transaction_id]
        signed = now["order_id"] + now["status_code"] + now["gross_amount"] + SERVER_KEY
        return now | {"signature_key": hashlib.sha512(signed.encode()).hexdigest()}
