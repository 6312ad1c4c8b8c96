"""What an endpoint's replica runs. The server writes this recipe; no job can ask for it."""

from typing import Literal, NamedTuple

from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes.base import Place, Recipe
from gardu.spec.recipes.model_options import DEBUG


class Source(NamedTuple):
    """Where weights come from: the hub, a folder, or a job's outputs or checkpoints."""

    text: str

    @property
    def job_folder(self) -> JobFolder | None:
        return JobFolder.find(self.text)

    @property
    def place(self) -> Place | None:
        is_folder = self.text.startswith("./") or ":" in self.text
        return Place.parse(self.text) if is_folder and not self.job_folder else None

    @property
    def hub_id(self) -> str | None:
        return None if self.text == DEBUG or self.job_folder or self.place else self.text


def media_domains(engine_args: list[str]) -> list[str]:
    """The values of vLLM's --allowed-media-domains. The last one given counts."""
    domains: list[str] = []
    is_listing = False
    for argument in engine_args:
        if argument.startswith("-"):
            flag, _, value = argument.partition("=")
            is_listing = flag.replace("_", "-") == "--allowed-media-domains"
            if is_listing:
                domains = [value] if value else []
        elif is_listing:
            domains.append(argument)
    return domains


class Serve(Recipe):
    name: Literal["serve"] = "serve"
    endpoint: str
    engine: Literal["vllm", "transformers"] | None  # None runs the command.
    command: str | list[str] | None
    model: str
    revision: str | None
    adapters: dict[str, str]  # By the name that requests give. The endpoint's own is always on.
    task: Literal["generate", "embed"]
    max_model_len: int | None
    tp: int | None
    pp: int | None
    fp8: bool
    engine_args: list[str]

    def sources(self) -> dict[str, Source]:
        """By the option that names each."""
        adapters = {f"adapters.{n.rpartition(':')[2]}": Source(s) for n, s in self.adapters.items()}
        return {"model": Source(self.model)} | adapters

    def places(self) -> dict[str, Place]:
        return {option: found.place for option, found in self.sources().items() if found.place}

    def hub_model(self) -> str | None:
        return Source(self.model).hub_id

    def job_folders(self) -> list[JobFolder]:
        return sorted({found.job_folder for found in self.sources().values() if found.job_folder})
