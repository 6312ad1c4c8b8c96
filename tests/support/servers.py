"""PostgreSQL and Redis, each with a password, on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
import redis

from tests.support.processes import Service, free_port, program


class Postgres:
    def __init__(self):
        folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        initdb, postgres = (program(name, "postgresql", folders) for name in ("initdb", "postgres"))
        self._folder = Path(tempfile.mkdtemp(prefix="gardu-postgres-"))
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
        self._server = f"postgresql://gardu:{password}@127.0.0.1:{port}"
        command = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-N", 200]
        self.service = Service(command, self._folder / "log", **options)
        self.await_ready()

    def await_ready(self):
        def answers():
            with suppress(psycopg.OperationalError):
                return self._run("SELECT 1")

        self.service.until(answers, "PostgreSQL")

    def new_database(self, template="template0"):
        name = f"test_{secrets.token_hex(6)}"
        self._run(f"CREATE DATABASE {name} TEMPLATE {template.rpartition('/')[2]}")
        return f"{self._server}/{name}"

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
