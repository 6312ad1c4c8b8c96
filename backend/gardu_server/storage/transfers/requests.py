"""What a customer asks for, and what is stored of it."""

from fnmatch import fnmatchcase
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from gardu.errors import FieldError, InputError
from gardu.messages import Message
from gardu.spec.fields import (
    AnyCase,
    Input,
    Name,
    Note,
    Slug,
    Text,
    comma_separated,
    path_in_volume,
)
from gardu.spec.job import SecretName
from gardu_server.storage.transfers import addresses
from gardu_server.storage.transfers.addresses import HubRepo, InVolume, S3Prefix, WebFile

_SOURCE_OPTIONS = {
    WebFile: {"secrets", "sha256"},
    S3Prefix: {"secrets", "endpoint", "region", "include", "exclude"},
    HubRepo: {"secrets", "include", "exclude"},
    InVolume: {"snapshot", "keep_folder_name", "include", "exclude"},
}


def _source(text: str) -> str:
    addresses.parse(text.strip())
    return text.strip()


def _s3_target(text: str) -> str:
    if not text.strip().lower().startswith("s3://"):
        raise InputError(Message("transfers.not_an_s3_prefix"))
    return _source(text)


def _endpoint(text: str) -> str:
    url = addresses.web_url(text)
    if url.userinfo or url.query or url.fragment:
        raise InputError(Message("transfers.not_an_endpoint"))
    return str(url)


def _target_path(text: str) -> str:
    """A final slash stays, since it says that a single file goes into this folder."""
    path = path_in_volume(text)
    return f"{path}/" if path and text.endswith("/") else path


_Address = Annotated[Text, Field(max_length=8192)]
_Patterns = Annotated[list[Note], Field(max_length=64), BeforeValidator(comma_separated)]


class _Common(Input):
    secrets: Annotated[list[SecretName], Field(max_length=3), BeforeValidator(comma_separated)] = (
        Field(
            [],
            description="Names of secrets. For S3, one that holds `KEY_ID:SECRET_KEY`, or "
            "`AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Otherwise one that holds a token.",
        )
    )
    endpoint: Annotated[Note, AfterValidator(_endpoint)] | None = Field(
        None, description="The URL of an S3 service other than Amazon's."
    )
    region: Slug | None = Field(None, description="The bucket's region.")
    snapshot: Name | None = Field(None, description="Read the volume as it was in this snapshot.")
    include: _Patterns = Field([], description="Only the files that match one, such as `*.json`.")
    exclude: _Patterns = Field([], description="Not the files that match one.")


class ImportIn(_Common):
    source: Annotated[_Address, AfterValidator(_source)] = Field(
        description="`https://…`, `s3://BUCKET/PREFIX`, `hf://OWNER/MODEL`, "
        "`hf://datasets/OWNER/NAME`, or `NAME:/path` for a copy inside the platform."
    )
    path: Annotated[str, AfterValidator(_target_path)] = Field(
        "", description="Where a folder's files go. A single file keeps its name in a folder."
    )
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$"), AnyCase] | None = Field(
        None, description="The checksum that the file at an `https://` source must have."
    )
    keep_folder_name: bool = Field(
        False, description="For a copy: a folder arrives below `path` under its own name."
    )

    @model_validator(mode="after")
    def _options_suit_the_source(self) -> Self:
        honoured = _SOURCE_OPTIONS[type(addresses.parse(self.source))] | {"source", "path"}
        for field, value in self:
            if value and field not in honoured:
                raise FieldError(field, Message("transfers.not_for_this_source"))
        return self


class ExportIn(_Common):
    target: Annotated[_Address, AfterValidator(_s3_target)] = Field(
        description="`s3://BUCKET/PREFIX`."
    )
    path: Annotated[str, AfterValidator(path_in_volume)] = Field(
        "", description="The file or folder to export."
    )


class Options(BaseModel):
    """The part of a request that a transfer's row holds in the clear."""

    source_volume: str = ""  # Its name, which may be JOB_ID.outputs or JOB_ID.checkpoints.
    source_path: str = ""
    target_path: str = ""  # With a final slash if it is known to be a folder.
    secrets: list[str] = []
    endpoint: str | None = None
    region: str | None = None
    snapshot: str | None = None
    sha256: str | None = None
    keep_folder_name: bool = False
    include: list[str] = []
    exclude: list[str] = []

    def wants(self, name: str) -> bool:
        """`name` is a path below the source."""
        is_included = not self.include or _matches(name, self.include)
        return is_included and not _matches(name, self.exclude)


def _matches(name: str, patterns: list[str]) -> bool:
    """A star also matches slashes, and a folder's name matches all that it holds."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")
        for pattern in patterns
    )


def path_of_single_file(target: str, name: str) -> str:
    """In a volume or a bucket. The file keeps its name if the target is a folder."""
    return target + name if not target or target.endswith("/") else target


def path_below(target: str, name: str) -> str:
    return f"{target.removesuffix('/')}/{name}" if target else name
