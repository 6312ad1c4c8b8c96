"""A real image registry on loopback that asks for a password."""

import secrets

import httpx

from tests.support.processes import Service, free_port, program
from tests.testbeds.commands import run


class Registry:
    def __init__(self, folder):
        server = program("docker-registry", "docker-registry")
        htpasswd = program("htpasswd", "apache2-utils")
        self.address = f"127.0.0.1:{free_port()}"
        self.user, self.password = "customer", secrets.token_hex()
        folder.mkdir(parents=True, exist_ok=True)
        run(htpasswd, "-Bci", folder / "users", self.user, input=self.password)
        (folder / "config.yml").write_text(f"""
version: 0.1
http: {{addr: "{self.address}"}}
storage: {{filesystem: {{rootdirectory: "{folder}/images"}}}}
auth: {{htpasswd: {{realm: gardu, path: "{folder}/users"}}}}
""")
        self._client = ["docker", "--config", folder / "client"]
        self._service = Service([server, "serve", folder / "config.yml"], folder / "log")
        self._service.until(self._answers, "the registry")

    def _answers(self):
        try:
            return httpx.get(f"http://{self.address}/v2/", trust_env=False).status_code == 401
        except httpx.TransportError:
            return False

    def push(self, image, name):
        """Returns its full name, which Docker can then only pull, and only with the password."""
        remote = f"{self.address}/{name}"
        login = ["login", "--username", self.user, "--password-stdin", self.address]
        run(*self._client, *login, input=self.password)
        for step in ("tag", image, remote), ("push", remote), ("rmi", remote):
            run(*self._client, *step)
        return remote

    def close(self):
        self._service.stop()
