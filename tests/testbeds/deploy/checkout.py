"""A copy of the working tree, so that a developer's own .env is neither read nor replaced."""

import json
import secrets
import shutil

from tests.support.processes import ROOT
from tests.testbeds import server_images
from tests.testbeds.commands import run


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in run(*listing, cwd=ROOT).stdout.split("\0"):
            if (ROOT / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        # PostgreSQL's has characters that would break a URL.
        self._settings = {"POSTGRES_PASSWORD": f"{secrets.token_hex()}/@%41:"}
        self.configure(REDIS_PASSWORD=secrets.token_hex(), **server_images.STAND_INS)

    def configure(self, **changes):
        self._settings |= changes
        lines = "".join(f"{name}={value}\n" for name, value in self._settings.items() if value)
        (self.folder / ".env").write_text((ROOT / ".env.example").read_text() + lines)

    def compose(self, *arguments, **options):
        return run("docker", "compose", *arguments, cwd=self.folder, **options)

    def inside(self, service, *command):
        return self.compose("exec", "-T", service, *command).stdout.strip()

    def admin(self, *arguments):
        return self.inside("api", "gardu", "admin", *arguments)

    def services(self):
        return json.loads(self.compose("config", "--format=json").stdout)["services"]

    def containers(self, *services):
        return list(
            map(json.loads, self.compose("ps", "--format=json", *services).stdout.splitlines())
        )

    def remove(self):
        print(self.compose("logs", "--tail=100", check=False).stdout)
        self.compose("down", "--volumes")
