"""A model, dataset or space on the Hugging Face hub, read through its HTTP API at one commit.

huggingface_hub has one HTTP client and one token for a whole process, which organisations with
different rules cannot share.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from gardu_server.storage.transfers import connections, errors
from gardu_server.storage.transfers.addresses import HubRepo
from gardu_server.storage.transfers.connections import Connections
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.sources import ranges
from gardu_server.storage.transfers.sources.base import Checksum, Content, RemoteFile, stamp_of

_Document = TypeVar("_Document")


class _Revision(BaseModel):
    sha: str = Field(pattern="^[0-9a-f]{40}$")


class _LargeFile(BaseModel):
    oid: str


class _TreeEntry(BaseModel):
    type: str
    path: str
    size: int = Field(0, ge=0)
    oid: str
    lfs: _LargeFile | None = None


_REVISION, _TREE = TypeAdapter(_Revision), TypeAdapter(list[_TreeEntry])


class HubSource:
    def __init__(self, run: Run, way_out: Connections, address: HubRepo, token: str | None) -> None:
        self._run, self._way_out, self._address, self._token = run, way_out, address, token
        self._hub = connections.hub_url()
        self._api = f"{self._hub}/api/{address.kind}s/{address.repo}"
        self._commit = ""

    def files(self) -> Iterator[RemoteFile]:
        url = httpx.URL(f"{self._api}/revision/{quote(self._address.revision, safe='')}")
        self._commit = self._run.retrying(partial(self._fetch, url, _REVISION))[0].sha
        path = self._address.path
        if path:
            # Only its parent's listing says whether it is a file or a folder.
            parent, _, name = path.rpartition("/")
            found = next((e for e in self._tree(parent, False) if e.path == path), None)
            if found is None:
                return
            if found.type == "file":
                yield _remote_file(found, name)._replace(is_whole_source=True)
                return
        prefix = f"{path}/" if path else ""
        for entry in self._tree(path, True):
            if entry.type == "file" and entry.path.startswith(prefix):
                yield _remote_file(entry, entry.path.removeprefix(prefix))

    @contextmanager
    def open(self, file: RemoteFile, start: int) -> Iterator[Content]:
        kind = "" if self._address.kind == "model" else f"{self._address.kind}s/"
        url = f"{self._hub}/{kind}{self._address.repo}/resolve/{self._commit}/{quote(file.key)}"
        response = self._way_out.get(httpx.URL(url), self._token, ranges.header_from(start))
        with closing(response):
            ranges.require_success(response, file.key)
            yield Content(ranges.pieces_from(response, file, start), _checksum(file.version))

    def _tree(self, folder: str, is_recursive: bool) -> Iterator[_TreeEntry]:
        address = f"{self._api}/tree/{self._commit}/{quote(folder, safe='')}".removesuffix("/")
        query = {"recursive": is_recursive, "expand": False}
        url: httpx.URL | None = httpx.URL(address, params=query)
        while url:
            entries, url = self._run.retrying(partial(self._fetch, url, _TREE))
            yield from entries

    def _fetch(
        self, url: httpx.URL, form: TypeAdapter[_Document]
    ) -> tuple[_Document, httpx.URL | None]:
        """With the address of the next page."""
        token = self._token if connections.is_same_origin(url, httpx.URL(self._hub)) else None
        with closing(self._way_out.get(url, token)) as response:
            ranges.require_success(response, self._address.shown)
            try:
                document = form.validate_json(connections.document_of(response))
            except ValidationError:
                raise errors.not_understood(url.host) from None
        link = response.links.get("next", {}).get("url")
        return document, connections.linked(response.url, link) if link else None


def _remote_file(entry: _TreeEntry, name: str) -> RemoteFile:
    """The git id of a large file is that of its pointer, which holds the content's SHA-256."""
    content_id = entry.lfs.oid if entry.lfs else entry.oid
    stamp = stamp_of("hub", content_id, entry.size) if _checksum(content_id) else None
    return RemoteFile(name, entry.path, entry.size, stamp, version=content_id)


def _checksum(content_id: str | None) -> Checksum | None:
    """The hub hides it from a reader who may list a gated repository but not download it."""
    if content_id and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", content_id):
        return Checksum("git" if len(content_id) == 40 else "sha256", content_id)
    return None
