"""Streams code to the server and outputs from it."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from gardu.client import tree_download
from gardu.client.mover import Mover
from gardu.client.progress import Copied, counter
from gardu.client.transport import OnProgress, Transport, path, persistently
from gardu.client.undelivered import Fetcher
from gardu.errors import ApiError, InputError
from gardu.files import archive, output_layout
from gardu.files.code_folder import choose_files
from gardu.models import Code, Limits
from gardu.units import format_bytes

_CHUNK_BYTES = 2**20
# The server reads a whole archive through before it answers.
_UPLOAD_TIMEOUT_SECONDS = 600


def upload_folder(http: Transport, folder: Path, on_progress: OnProgress | None) -> Code:
    limits = http.call(Limits, "GET", "/v1/limits")
    folder = folder.resolve()
    with tempfile.TemporaryFile() as packed:
        try:
            choice = choose_files(folder)
            files = choice.chosen
            sizes = {file: file.lstat().st_size for file in files if not file.is_dir()}
            _refuse_past(limits.max_unpacked_bytes, sum(sizes.values()), sizes)
            count = counter("packing", sum(sizes.values()), on_progress)

            def on_file(size_bytes: int) -> None:
                count(size_bytes)
                _refuse_past(limits.max_upload_bytes, packed.tell(), sizes)

            archive.pack(folder, files, packed, on_file)
        except OSError as error:
            raise InputError(f"code: cannot pack {error.filename}: {error.strerror}") from None
        size_bytes = packed.tell()
        send = partial(
            http.read,
            "POST",
            "/v1/code",  # It is stored by its checksum, so a repeat adds nothing.
            content=lambda: _chunks(packed, counter("uploading", size_bytes, on_progress)),
            headers={"Content-Length": str(size_bytes)},
            timeout=_UPLOAD_TIMEOUT_SECONDS,
        )
        code = Code.model_validate_json(persistently(send))
        return code.model_copy(update={"left_out": choice.left_out})


def _refuse_past(limit_bytes: int, size_bytes: int, sizes: dict[Path, int]) -> None:
    if size_bytes > limit_bytes:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"code: the folder is over the limit of {format_bytes(limit_bytes)}; list large files "
            f"in .garduignore, such as {largest} ({format_bytes(sizes[largest])})"
        )


def _chunks(file: IO[bytes], advance: Callable[[int], None]) -> Iterator[bytes]:
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
        advance(len(chunk))


def download_outputs(
    http: Transport, job_id: str, folder: Path, on_progress: OnProgress | None
) -> list[Path]:
    mover = Mover(http, path("/v1/volumes/{}.outputs", job_id), persistently)
    try:
        saved = output_layout.arrange(mover.entries())
    except ApiError as error:
        if error.status != 404:  # It has none, or else the fetcher finds that there is no such job.
            raise
        saved = {}
    advance = counter("downloading", sum(one.size_bytes for one in saved.values()), on_progress)
    tree_download.download(replace(mover, advance=advance), saved.items(), folder, Copied())
    fetcher = Fetcher(http, folder, saved, counter("fetching from nodes", 0, on_progress))
    return [folder / name for name in fetcher.fetch_all(job_id)]
