"""A stand-in engine that needs only Python. It closes each connection, as HTTP/1.0 does."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()
        choice = {"index": 0, "message": {"role": "assistant", "content": "plain"}}
        answer = {"id": os.environ["GARDU_JOB_ID"], "choices": [choice]}
        self.wfile.write(json.dumps(answer).encode())


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
