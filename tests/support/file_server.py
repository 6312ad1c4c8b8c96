"""An HTTPS server on loopback that serves files, and can break off, stall and play a hub."""

import hashlib
import json
import re
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "c0de"


class Certificate:
    def __init__(self, folder):
        self.file, key = folder / "certificate.pem", folder / "key.pem"
        request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=files -addext"
        names = "subjectAltName=IP:127.0.0.1,DNS:files.test"
        command = [*request.split(), names, "-keyout", key, "-out", self.file]
        subprocess.run(command, check=True, capture_output=True)
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.load_cert_chain(self.file, key)


class Asked(NamedTuple):
    target: str
    headers: dict[str, str]


class FileServer:
    def __init__(self, certificate=None):
        self.files, self.redirects, self.headers, self.statuses = {}, {}, {}, []
        self.asked = []
        self.has_ranges = self.has_etags = self.has_lengths = True
        self.break_at = []  # For each of the next answers, the offset at which it breaks off.
        self.after_break = lambda: None
        self.stall_at = None
        self.may_go_on = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site, self._server.handle_error = self, lambda *_: None
        if certificate:
            self._server.socket = certificate.context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.may_go_on.set()
        self._server.shutdown()
        self._server.server_close()

    def starts(self):
        """The offset that each request asked for."""
        return [int(re.sub(r"\D", "", one.headers.get("range", "0"))) for one in self.asked]

    def publish(self, repo, contents, kind="model", revision="main"):
        """As the hub lists and serves a repository, with each entry on a page of its own."""
        api = f"/api/{kind}s/{repo}"
        self.files[f"{api}/revision/{revision}"] = json.dumps({"sha": COMMIT}).encode()
        for number, (path, data) in enumerate(contents.items()):
            git_id = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
            entry = {"type": "file", "path": path, "size": len(data), "oid": git_id}
            if path.endswith(".safetensors"):
                entry |= {"oid": "1" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
            page = f"{api}/page/{number}" if number else f"{api}/tree/{COMMIT}"
            self.files[page] = json.dumps([entry]).encode()
            link = f'<{self.url}{api}/page/{number + 1}>; rel="next"'
            self.headers[page] = {"Link": link} if number + 1 < len(contents) else {}
            prefix = "" if kind == "model" else f"/{kind}s"
            self.files[f"{prefix}/{repo}/resolve/{COMMIT}/{path}"] = data


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        site, path = self.server.site, unquote(urlsplit(self.path).path)
        site.asked.append(Asked(self.path, {k.lower(): v for k, v in self.headers.items()}))
        if site.statuses:
            return self._begin(site.statuses.pop(0), {})
        if path in site.redirects:
            return self._begin(302, {"Location": site.redirects[path]})
        if path not in site.files:
            return self._begin(404, {})
        data, headers, start = site.files[path], dict(site.headers.get(path, {})), 0
        etag = f'"{hashlib.sha1(data).hexdigest()}"'
        if site.has_ranges and self.headers.get("If-Range", etag) == etag:
            start = int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        if site.has_etags:
            headers["ETag"] = etag
        if site.has_lengths:
            headers["Content-Length"] = len(data) - start
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self._begin(206 if start else 200, headers)
        with suppress(OSError):
            self._send(site, memoryview(data), start)
        return None

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, site, data, start):
        if site.break_at and site.break_at[0] < len(data):
            self.wfile.write(data[start : site.break_at.pop(0)])
            site.after_break()
            return
        if site.stall_at and site.stall_at < len(data):
            stall_at, site.stall_at = site.stall_at, None
            self.wfile.write(data[start:stall_at])
            site.may_go_on.wait(120)
            start = stall_at
        self.wfile.write(data[start:])
