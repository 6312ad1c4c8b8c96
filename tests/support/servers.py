"""PostgreSQL, Redis and SeaweedFS, each with a password, on loopback."""

import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import boto3
import psycopg
import redis
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import Service, free_port, program
from tests.testbeds.cache import CACHE


def _place(fsync):
    """In memory if nothing has to last: a disk is slow to copy and delete a database's files."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    return "/dev/shm" if fsync == "off" and has_room else None


class Postgres:
    def __init__(self, fsync="on"):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb, postgres = (program(name, "postgresql", folders) for name in ("initdb", "postgres"))
        self._folder = Path(tempfile.mkdtemp(prefix="gardu-postgres-", dir=_place(fsync)))
        password, port = secrets.token_hex(8), free_port()
        (self._folder / "password").write_text(password)
        options = {"cwd": self._folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, "nobody")
        setup = ["-D", "data", "-U", "gardu", "-A", "md5", "--pwfile=password", "-E", "UTF8"]
        subprocess.run(
            [initdb, *setup, "--no-locale", "--no-sync"], check=True, capture_output=True, **options
        )
        self._version = int((self._folder / "data/PG_VERSION").read_text())
        self._server = f"postgresql://gardu:{password}@127.0.0.1:{port}"
        command = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-N", 200]
        self.service = Service([*command, f"--fsync={fsync}"], self._folder / "log", **options)
        self.await_ready()

    def await_ready(self):
        def answers():
            with suppress(psycopg.OperationalError):
                return self._run("SELECT 1")

        self.service.until(answers, "PostgreSQL")

    def restart(self):
        self.service.stop(signal.SIGINT)
        self.service.start()
        self.await_ready()

    def fail_over(self):
        """A standby that has all of the log is promoted, at the same address."""
        (self._folder / "data/standby.signal").touch()
        self.restart()
        self._run("SELECT pg_promote()")

    def new_database(self, template="template0"):
        name = f"test_{secrets.token_hex(6)}"
        # Twice as fast as the copy through the log that is the default from version 15.
        strategy = "STRATEGY FILE_COPY" if self._version >= 15 else ""
        self._run(f"CREATE DATABASE {name} TEMPLATE {template.rpartition('/')[2]} {strategy}")
        return f"{self._server}/{name}"

    def drop_database(self, url):
        self._run(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _run(self, statement):
        with psycopg.connect(f"{self._server}/postgres", autocommit=True) as connection:
            return connection.execute(statement).statusmessage

    def close(self):
        self.service.stop(signal.SIGQUIT)
        shutil.rmtree(self._folder)


class Redis:
    def __init__(self, folder):
        server = program("redis-server", "redis-server")
        password, port = secrets.token_hex(8), free_port()
        self.url = f"redis://:{password}@127.0.0.1:{port}/0"
        command = [server, "--bind", "127.0.0.1", "--port", port, "--requirepass", password]
        self.service = Service([*command, "--save", ""], folder / "redis.log", cwd=folder)
        self.await_ready()

    def await_ready(self):
        def answers():
            with suppress(redis.RedisError), redis.Redis.from_url(self.url) as client:
                return client.ping()

        self.service.until(answers, "Redis")

    def close(self):
        self.service.stop()


class Seaweed:
    """An S3-compatible server with one bucket."""

    def __init__(self, folder):
        installer = "micromamba install -c conda-forge"
        weed = program("weed", "seaweedfs", [CACHE / "seaweedfs/bin"], installer)
        key, secret = "gardu", f"{secrets.token_hex(8)}/+"
        login = {"accessKey": key, "secretKey": secret}
        identity = {"name": key, "credentials": [login], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder}
        options |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
        options |= {"master.peers": "none", "master.telemetry": "false", "volume.max": 100}
        options |= {"master.volumeSizeLimitMB": 1024, "volume.preStopSeconds": 0}
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        self.service = Service(command, folder / "weed.log", cwd=folder)
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.endpoint, self.login = endpoint, (key, secret)
        self.url = f"s3://{key}:{quote(secret, safe='')}@gardu/here?endpoint={endpoint}"
        self.s3 = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=Config(retries={"max_attempts": 0}),
        )

        def takes_objects():
            with suppress(BotoCoreError, ClientError):
                with suppress(ClientError):
                    self.s3.create_bucket(Bucket="gardu")
                return self.s3.put_object(Bucket="gardu", Key="probe", Body=b"x")

        self.service.until(takes_objects, "SeaweedFS")

    def keys(self, prefix):
        found = self.s3.list_objects_v2(Bucket="gardu", Prefix=f"here/{prefix}")
        return [item["Key"].removeprefix("here/") for item in found.get("Contents", ())]

    def close(self):
        self.service.stop(signal.SIGKILL)


@contextmanager
def balancer(*ports):
    """Yields a port whose connections go to each of these in turn."""
    turns = itertools.cycle(ports)

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Forwarder(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", next(turns))) as upstream:
                threading.Thread(target=copy, args=(upstream, self.request), daemon=True).start()
                copy(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
