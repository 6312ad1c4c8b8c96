"""The places that a transfer reads or writes, as people write them.

No error repeats an address, which may hold a password or a signature.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote

import httpx

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.fields import path_in_volume

_HUB_NAME = r"\w[\w.-]{0,95}"
# The form that huggingface_hub reads. A revision has a slash only in these two kinds of ref.
_HUB = re.compile(
    rf"((?P<kind>model|dataset|space)s/)?(?P<repo>{_HUB_NAME}(/{_HUB_NAME})?)"
    r"(@(?P<revision>refs/(pr|convert)/[\w.-]+|[^/]+))?(/(?P<path>.*))?",
    re.ASCII,
)
_S3 = re.compile(r"(?P<bucket>[A-Za-z0-9][\w.-]{1,254})(/(?P<key>.*))?", re.ASCII)
_IN_VOLUME = re.compile(r"(?s)(?P<name>[\w-]+(\.\w+)?):(?!//)(?P<path>.*)")


class WebFile(NamedTuple):
    url: httpx.URL

    @property
    def shown(self) -> str:
        return str(self.url.copy_with(userinfo=b"", query=None, fragment=None))


class S3Prefix(NamedTuple):
    bucket: str
    key: str  # Of one object, or of a folder, which may end in a slash.

    @property
    def shown(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


class HubRepo(NamedTuple):
    kind: str
    repo: str
    revision: str
    path: str

    @property
    def shown(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{kind}{self.repo}{revision}/{self.path}".removesuffix("/")


class InVolume(NamedTuple):
    name: str  # A volume's, `JOB_ID.outputs` or `JOB_ID.checkpoints`.
    path: str

    @property
    def shown(self) -> str:
        return f"{self.name}:/{self.path}"


Address = WebFile | S3Prefix | HubRepo | InVolume


def parse(text: str) -> Address:
    scheme, _, rest = text.partition("://")
    match scheme.lower():
        case "https":
            return WebFile(web_url(text))
        case "s3":
            return _s3_prefix(rest)
        case "hf":
            return _hub_repo(rest)
    if found := _IN_VOLUME.fullmatch(text):
        return InVolume(found["name"].lower(), path_in_volume(found["path"]))
    raise InputError(Message("transfers.not_a_source"))


def web_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise InputError(Message("transfers.not_a_url"))


def _s3_prefix(text: str) -> S3Prefix:
    found = _S3.fullmatch(text)
    # HTTP clients and servers resolve dots in a path, so such a key would name another object.
    if not found or {".", ".."} & set(text.split("/")):
        raise InputError(Message("transfers.not_an_s3_prefix"))
    return S3Prefix(found["bucket"], found["key"] or "")


def _hub_repo(text: str) -> HubRepo:
    found = _HUB.fullmatch(text)
    revision = unquote(found["revision"] or "main") if found else ""
    if not found or revision in (".", ".."):
        raise InputError(Message("transfers.not_a_hub_repo"))
    path = path_in_volume(found["path"] or "")
    return HubRepo(found["kind"] or "model", found["repo"], revision, path)
