"""What `prepare` leaves on its node for `run`."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel
from torch import distributed

from gardu.errors import InputError


def prepared_path(name: str) -> Path:
    folder = Path.home() / "recipe"
    folder.mkdir(exist_ok=True)
    return folder / name


def remark(line: str) -> None:
    """For the job's log."""
    print(f"[gardu] {line}", flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Plan(BaseModel):
    model_folder: Path
    fingerprint: str  # Of the model's version and the tokens.

    def save(self) -> None:
        prepared_path("plan.json").write_text(self.model_dump_json())

    @classmethod
    def agreed(cls) -> Self:
        """Call on every rank. Each node read the data and fetched the model for itself."""
        plan = cls.model_validate_json(prepared_path("plan.json").read_text())
        fingerprints = [""] * distributed.get_world_size()
        distributed.all_gather_object(fingerprints, plan.fingerprint)
        if len(set(fingerprints)) > 1:
            raise InputError("the data or the model changed while the nodes read it; submit again")
        return plan
