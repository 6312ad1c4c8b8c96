"""Streams code to the server and outputs from it."""

import hashlib
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from gardu.client.transport import OnProgress, Transport, path, persistently
from gardu.client.undelivered import Fetcher
from gardu.errors import GarduError, InputError
from gardu.files import archive
from gardu.files.code_folder import choose_files
from gardu.models import Code, Limits, Output
from gardu.units import format_bytes

_CHUNK_BYTES = 2**20
# The server reads a whole archive through before it answers.
_UPLOAD_TIMEOUT_SECONDS = 600


def counter(stage: str, total_bytes: int, on_progress: OnProgress | None) -> Callable[[int], None]:
    done_bytes, turn = 0, threading.Lock()

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes
        with turn:
            done_bytes += size_bytes
            if on_progress:
                on_progress(stage, done_bytes, total_bytes)

    return advance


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
    outputs = local_names(list(http.items(Output, path("/v1/jobs/{}/outputs", job_id))))
    advance = counter("downloading", sum(o.size_bytes for o in outputs.values()), on_progress)
    for name, output in outputs.items():
        target = below(folder, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        persistently(partial(_download, http, job_id, output, target, advance))
    fetcher = Fetcher(http, folder, outputs, counter("fetching from nodes", 0, on_progress))
    return [folder / name for name in fetcher.fetch_all(job_id)]


def below(folder: Path, name: str) -> Path:
    """Where to save a file whose name someone else chose."""
    target = folder / archive.safe_relative_path(name)
    if not target.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name!r} would be written outside {folder}")
    return target


def local_names(outputs: list[Output]) -> dict[str, Output]:
    """Merge the nodes' outputs. If two disagree about a name, each node gets its own folder.

    Of the job's folder only the files in question move, since each node often has its own log.
    """
    named = [(archive.safe_relative_path(output.path), output) for output in outputs]
    by_node = {f"node-{output.node_rank}/{name}": output for name, output in named}
    if _disputed([(name, output) for name, output in named if not output.is_from_job_folder]):
        return by_node
    disputed, merged = _disputed(named), []
    for name, output in named:
        must_move = output.is_from_job_folder and name in disputed
        merged.append((f"node-{output.node_rank}/{name}" if must_move else name, output))
    return by_node if _disputed(merged) else dict(merged)


def _disputed(named: list[tuple[str, Output]]) -> set[str]:
    """The names that stand for different files, or for both a file and a folder."""
    digests = defaultdict(set)
    for name, output in named:
        digests[name].add(output.sha256)
    folders = {str(parent) for name in digests for parent in PurePosixPath(name).parents}
    return {name for name, found in digests.items() if len(found) > 1 or name in folders}


def _download(
    http: Transport, job_id: str, output: Output, target: Path, advance: Callable[[int], None]
) -> None:
    draft = target.with_name(f".{output.sha256[:16]}.part")
    digest = hashlib.sha256()
    try:
        with (
            http.stream("GET", path("/v1/jobs/{}/outputs/{}", job_id, output.id)) as response,
            draft.open("wb") as file,
        ):
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                file.write(chunk)
                digest.update(chunk)
                advance(len(chunk))
        if digest.hexdigest() != output.sha256:
            raise GarduError(f"{output.path!r} arrived damaged; download it again")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
