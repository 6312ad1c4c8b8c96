"""Docker or Podman, through its own command."""

import base64
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gardu.messages import Message
from gardu_agent.errors import Abandoned, AttemptError
from gardu_agent.runtimes.base import Unusable

_TIMEOUT_SECONDS = 120
_PULL_TRIES = 3
_SMALL_FILE_BYTES = 2**20
_REFUSALS = ("denied", "unauthorized", "not found", "unknown", "no basic auth", "authentication")
_NODES_OWN = ("no space left", "connect to the docker daemon", "connect to the docker api")
_DOCKER_HUB = ("docker.io", "https://index.docker.io/v1/")


class EngineError(OSError):
    def __init__(self, text: str) -> None:
        super().__init__(0, " ".join(text.split())[-500:])

    def __str__(self) -> str:
        return str(self.strerror)


class Image(NamedTuple):
    id: str
    is_from_a_registry: bool
    volumes: list[str]
    env: dict[str, str]
    tags: list[str]


class Pull(NamedTuple):
    name: str
    deadline: float  # On the monotonic clock.
    give_up: threading.Event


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
        if self.name == "docker" and "DOCKER_HOST" not in self.env:
            # A customer's pull has a configuration of its own, which knows no context.
            with suppress(EngineError):
                endpoint = self.run("context", "inspect", "--format={{.Endpoints.docker.Host}}")
                self.env["DOCKER_HOST"] = endpoint
        # Where it keeps images.
        self.root = info.get("DockerRootDir") or info.get("store", {}).get("graphRoot") or "/"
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
                name = Path(program).name
                reasons.append(Message("agent.engine_is_silent", program=name, cause=str(error)))
        if len(reasons) == 2:
            raise Unusable(Message("agent.both", first=reasons[0], second=reasons[1]))
        raise Unusable(reasons[0] if reasons else Message("agent.no_container_engine"))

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

    def read_small_file(self, container: str, path: str) -> str:
        """Nothing if the container has no such file, or a huge one."""
        argv = [self.program, "cp", f"{container}:{path}", "-"]
        with subprocess.Popen(
            argv, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as copying:
            timer = threading.Timer(_TIMEOUT_SECONDS, copying.kill)
            timer.start()
            packed = copying.stdout.read(_SMALL_FILE_BYTES) if copying.stdout else b""
            timer.cancel()  # If there is more, closing the pipe ends it.
        with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            member = archive.next()
            if member and member.isfile() and (file := archive.extractfile(member)):
                return file.read().decode(errors="replace")
        return ""

    def local_image(self, name: str) -> Image | None:
        try:
            [image] = json.loads(self.run("image", "inspect", name))
        except EngineError:
            return None
        digests = image.get("RepoDigests") or ()
        # Podman gives what is built here a digest too, under the name `localhost`.
        is_pulled = any(not digest.startswith("localhost/") for digest in digests)
        config = image.get("Config") or {}
        env = dict(line.partition("=")[::2] for line in config.get("Env") or ())
        volumes = list(config.get("Volumes") or ())
        return Image(image["Id"], is_pulled, volumes, env, image.get("RepoTags") or [])

    def image_ids(self) -> set[str]:
        """As `local_image` writes them: Podman lists them with a prefix that it then leaves out."""
        listed = self.run("images", "--all", "--quiet", "--no-trunc").split()
        return {id_.removeprefix("sha256:") if self.name == "podman" else id_ for id_ in listed}

    def pull_as_a_customer(self, pull: Pull, login: str | None, scratch: Path) -> None:
        """With their own login or none, never the operator's."""
        first, slash, _ = pull.name.partition("/")
        is_host = slash and ("." in first or ":" in first or first == "localhost")
        registries = (first,) if is_host and first != _DOCKER_HUB[0] else _DOCKER_HUB
        entry = {"auth": base64.b64encode(login.encode()).decode()} if login else {}
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            # Never an empty list, or Docker would ask the machine's own credential helper.
            file = Path(folder, "config.json")
            file.write_text(json.dumps({"auths": dict.fromkeys(registries, entry)}))
            own = {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": str(file)}
            self.pull(pull, own)

    def pull(self, pull: Pull, login_env: dict[str, str] | None = None) -> None:
        """By default, with the operator's login."""
        name, deadline, give_up = pull
        env = self.env | (login_env or {})
        # Left bare, Podman would read `dir:x` and its like as a path on this machine.
        source = f"docker://{name}" if self.name == "podman" else name
        argv = [self.program, "pull", "--quiet", source]
        for tries in range(1, _PULL_TRIES + 1):
            with tempfile.TemporaryFile("w+", errors="replace") as output:
                process = subprocess.Popen(
                    argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
                while process.poll() is None:
                    if give_up.wait(0.05) or time.monotonic() > deadline:
                        process.kill()
                        process.wait()
                        if give_up.is_set():
                            raise Abandoned
                        message = Message("agent.pull_timed_out", image=name)
                        raise AttemptError("image_error", message)
                output.seek(0)
                text = " ".join(output.read().split())[-500:]
            if process.returncode == 0:
                return
            if any(words in text.lower() for words in _NODES_OWN):
                raise EngineError(text)
            if tries == _PULL_TRIES or any(word in text.lower() for word in _REFUSALS):
                message = Message("agent.pull_failed", image=name, output=text)
                raise AttemptError("image_error", message)
            give_up.wait(tries)
