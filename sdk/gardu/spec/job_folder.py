"""A folder among the files that an earlier job has left, which a later job or a replica reads."""

import re
from typing import Literal, NamedTuple, Self

from gardu.messages import Message
from gardu.spec.fields import path_in_volume

JOB_ID = re.compile(r"job_[0-9a-f]{24}")
ROOT_VARIABLE = "GARDU_OUTPUTS_FROM_ROOT"  # Each of a job's folders is there, as `str` writes it.
FIRST_VARIABLE = "GARDU_OUTPUTS_FROM"
_FOLDER = re.compile(rf"({JOB_ID.pattern})(?:\.(outputs|checkpoints))?:?(?:[/\\](.*))?", re.I)


class JobFolder(NamedTuple):
    job_id: str
    kind: Literal["outputs", "checkpoints"] = "outputs"
    path: str = ""  # In outputs, as `gardu download` lays them out. No slash at either end.

    @classmethod
    def find(cls, text: str) -> Self | None:
        """From `JOB_ID/FOLDER` or `JOB_ID.checkpoints/FOLDER`. None if it names no job."""
        match = _FOLDER.fullmatch(text.strip())
        if match is None:
            return None
        path = path_in_volume((match[3] or "").replace("\\", "/"))
        is_checkpoints = (match[2] or "").lower() == "checkpoints"
        return cls(match[1].lower(), "checkpoints" if is_checkpoints else "outputs", path)

    @classmethod
    def parse_outputs(cls, text: str) -> Self:
        folder = cls.find(text)
        if folder is None:
            raise ValueError(Message("spec.not_a_jobs_folder"))
        if folder.kind == "checkpoints":
            raise ValueError(Message("spec.checkpoints_need_resume"))
        return folder

    @property
    def volume_name(self) -> str:
        """Under which all of those outputs or checkpoints are read."""
        return f"{self.job_id}.{self.kind}"

    def is_of(self, job_id: str, kind: str) -> bool:
        return (self.job_id, self.kind) == (job_id, kind)

    def __str__(self) -> str:
        root = self.job_id if self.kind == "outputs" else self.volume_name
        return f"{root}/{self.path}" if self.path else root
