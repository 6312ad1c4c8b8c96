"""Runs the operator's own `create`, `list` and `destroy` programs."""

import os

from gardu.files.text import NotText, decode_text
from gardu.messages import Message, message_of
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import NO_CAPACITY, Machine, ProviderRequest
from gardu_worker.providers import bootstrap
from gardu_worker.providers.base import ProviderError, StartFailed
from gardu_worker.providers.shells import ProgramFailed, run_locally


class CommandProvider:
    def __init__(self, config: ProviderConfig, settings: Settings) -> None:
        self._spec, block = config.spec, config.spec["command"]
        # Only from this folder, so that an admin's key alone cannot run a program on the worker.
        self._folder = settings.provider_dir.resolve() / block["program"]
        self._env = block["env"] | dict(config.credentials)
        allowed = self._folder / "variables"
        try:
            names = decode_text(allowed.read_bytes()).split() if allowed.is_file() else []
        except NotText as error:
            problem = Message("fleet.error_at", place=allowed, problem=message_of(error))
            raise ProviderError(problem) from None
        if unlisted := self._env.keys() - set(names):  # Such as PATH or LD_PRELOAD.
            problem = Message("fleet.unlisted_variable", name=min(unlisted), file=allowed)
            raise ProviderError(problem)
        self._env |= {"GARDU_POOL": config.spec["name"], "GARDU_HOSTS": " ".join(block["hosts"])}

    def create(self, request: ProviderRequest) -> None:
        if self._exists(request.machine):
            return
        try:
            self._run("create", request.machine, bootstrap.start(self._spec, request))
        except ProgramFailed as error:
            if error.exit_code == os.EX_TEMPFAIL:
                raise StartFailed(message_of(error), NO_CAPACITY) from None
            raise

    def check(self, request: ProviderRequest) -> bool:
        # A fixed host does not vanish, but its controller may miss a listing.
        if not (self._spec["command"]["hosts"] or self._exists(request.machine)):
            raise StartFailed(Message("fleet.machine_not_listed"))
        return False

    def destroy(self, machine: Machine) -> None:
        if self._exists(machine):
            self._run("destroy", machine)

    def machines(self) -> list[Machine]:
        lines = filter(None, map(str.split, self._run("list").splitlines()))
        return [Machine(words[0], {"name": "".join(words[1:2])}) for words in lines]

    def _exists(self, machine: Machine) -> bool:
        return any(found.id == machine.id for found in self.machines())

    def _run(self, program: str, machine: Machine | None = None, text: str = "") -> str:
        argv = [str(self._folder / program)]
        argv += [machine.id, machine.details["name"]] if machine else []
        return run_locally(argv, text, self._env, self._spec["command"]["timeout"])
