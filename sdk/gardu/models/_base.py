from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict

_Item = TypeVar("_Item")


class Answer(BaseModel):
    # Built on first use: a command that needs two of these should not pay for all.
    model_config = ConfigDict(from_attributes=True, defer_build=True)


class Page(Answer, Generic[_Item]):
    items: list[_Item]
    next_cursor: str | None = None


class FieldProblem(Answer):
    field: str
    message: str


class Problem(Answer):
    """An RFC 9457 problem."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    errors: list[FieldProblem] = []


class Reason(Answer):
    code: str
    message: str


class Limits(Answer):
    max_body_bytes: int
    max_prompt_bytes: int
    max_upload_bytes: int
    max_unpacked_bytes: int
    max_log_bytes: int
    max_output_bytes: int
    max_output_files: int
    max_volume_files: int
    max_checkpoint_bytes: int
    max_grace_seconds: int
