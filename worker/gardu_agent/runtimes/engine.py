"""Docker or Podman, through its own command."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from gardu_agent.runtimes.base import Unusable
from gardu_agent.staging import Abandoned, StagingError

_TIMEOUT_SECONDS = 120
_PULL_TRIES = 3
_REFUSALS = ("denied", "unauthorized", "not found", "unknown", "no basic auth", "authentication")
_DOCKER_HUB = ("docker.io", "https://index.docker.io/v1/")


class EngineError(OSError):
    def __init__(self, said: str) -> None:
        super().__init__(0, " ".join(said.split())[-500:])

    def __str__(self) -> str:
        return str(self.strerror)


class Engine:
    def __init__(self, program: str) -> None:
        self.program, self.name = program, Path(program).name
        self.env = {n: value for n, value in os.environ.items() if not n.startswith("GARDU_")}
        described = self.run("info", "--format", "{{json .}}", timeout_seconds=20)
        info = json.loads(described)
        if errors := info.get("ServerErrors"):
            raise EngineError(errors[0])
        if "host" in info:  # Some systems install Podman under the name `docker`.
            self.name = "podman"
        self.is_rootless = "name=rootless" in (info.get("SecurityOptions") or ()) or bool(
            info.get("host", {}).get("security", {}).get("rootless")
        )

    @classmethod
    def find(cls) -> "Engine":
        reasons = []
        for program in filter(None, map(shutil.which, ("docker", "podman"))):
            try:
                return cls(program)
            except (OSError, ValueError) as error:
                reasons.append(f"{Path(program).name} does not answer ({error})")
        raise Unusable(" and ".join(reasons) or "neither Docker nor Podman is installed")

    def run(self, *arguments: str, given: str = "", timeout_seconds: int = _TIMEOUT_SECONDS) -> str:
        try:
            done = subprocess.run(
                [self.program, *arguments],
                env=self.env,
                input=given,
                capture_output=True,
                errors="replace",
                timeout=timeout_seconds,
            )
        except subprocess.TimeoutExpired:
            raise EngineError(f"no answer within {timeout_seconds} s") from None
        if done.returncode:
            raise EngineError(done.stderr or done.stdout)
        return done.stdout.strip()

    def local_image(self, name: str) -> tuple[str, bool] | None:
        """Its id, and whether it came from a registry."""
        try:
            [image] = json.loads(self.run("image", "inspect", name))
        except EngineError:
            return None
        digests = image.get("RepoDigests") or ()
        # Podman gives what is built here a digest too, under the name `localhost`.
        return image["Id"], any(not digest.startswith("localhost/") for digest in digests)

    def pull_as_the_operator(self, name: str, give_up: threading.Event) -> None:
        self._pull(name, self.env, give_up)

    def pull_as_a_customer(self, name: str, login: str | None, give_up: threading.Event) -> None:
        """With their own login or none, never the operator's."""
        first, slash, _ = name.partition("/")
        is_host = slash and ("." in first or ":" in first or first == "localhost")
        registries = (first,) if is_host and first != _DOCKER_HUB[0] else _DOCKER_HUB
        entry = {"auth": base64.b64encode(login.encode()).decode()} if login else {}
        with tempfile.TemporaryDirectory(prefix="gardu-login-") as folder:
            # Never an empty list, or Docker would ask the machine's own credential helper.
            file = Path(folder, "config.json")
            file.write_text(json.dumps({"auths": dict.fromkeys(registries, entry)}))
            own = {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": str(file)}
            self._pull(name, self.env | own, give_up)

    def _pull(self, name: str, env: Mapping[str, str], give_up: threading.Event) -> None:
        # Left bare, Podman would read `dir:x` and its like as a path on this machine.
        argv = [
            self.program,
            "pull",
            "--quiet",
            f"docker://{name}" if self.name == "podman" else name,
        ]
        for tries in range(1, _PULL_TRIES + 1):
            with tempfile.TemporaryFile("w+", errors="replace") as output:
                process = subprocess.Popen(
                    argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
                while process.poll() is None:
                    if give_up.wait(0.05):
                        process.kill()
                        process.wait()
                        raise Abandoned
                output.seek(0)
                said = " ".join(output.read().split())[-500:]
            if process.returncode == 0:
                return
            if tries == _PULL_TRIES or any(word in said.lower() for word in _REFUSALS):
                raise StagingError("image_error", f"the image {name} could not be pulled: {said}")
            give_up.wait(tries)
