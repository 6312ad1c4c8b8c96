"""Keeps tokenised data for the organisation's later attempts and jobs.

A result's name is a checksum of all that it was made from, so a changed input never finds it.
"""

import fcntl
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import gardu.files
from gardu.protocol.agent import TOKEN_CACHE_BYTES_VARIABLE, TOKEN_CACHE_VARIABLE
from gardu.train._recipes.prepared import prepared_path, remark

Facts = dict[str, Any]  # What a recipe knows of its tokens, as JSON.

_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "tiktoken", "jinja2", "pyarrow")
_RECORD = "record.json"


class Inputs(NamedTuple):
    data: Sequence[Path]
    tokenizer_dir: Path  # As the tokenizer has saved itself.
    options: object  # As JSON.


def tokenise_once(inputs: Inputs, names: Sequence[str], tokenise: Callable[[], Facts]) -> Facts:
    """`tokenise` writes the prepared files of those names, unless the cache has them."""
    if not (root := os.environ.get(TOKEN_CACHE_VARIABLE)):
        return tokenise()
    entry = Path(root, _checksum_of_inputs(inputs))
    with ExitStack() as held:
        # Of a gang, one node tokenises and the others wait. Without locks, each does the work.
        with suppress(OSError):
            fcntl.flock(held.enter_context(entry.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        if entry.exists():
            held.close()  # The nodes may copy it together.
            if (facts := _restore(entry, names)) is not None:
                return facts
        said = io.StringIO()
        try:
            with redirect_stdout(said):
                facts = tokenise()
        finally:
            print(said.getvalue(), end="", flush=True)
        if _checksum_of_inputs(inputs) == entry.name:  # Or a volume has changed meanwhile.
            _store(entry, names, {"facts": facts, "said": said.getvalue()})
        return facts


def _restore(entry: Path, names: Sequence[str]) -> Facts | None:
    """To the job's own disk, so that no paid step waits for a shared mount."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((entry / _RECORD).read_text())
        for name in names:
            shutil.copyfile(entry / name, prepared_path(name))
        if record["sha256"] == _checksums(map(prepared_path, names)):
            remark("The tokens come from the cache.")
            print(record["said"], end="", flush=True)
            return dict(record["facts"])
    remark("The cached tokens could not be used, so the data is tokenised again.")
    for name in names:
        prepared_path(name).unlink(missing_ok=True)
    shutil.rmtree(entry, ignore_errors=True)
    return None


def _store(entry: Path, names: Sequence[str], record: Facts) -> None:
    files = [prepared_path(name) for name in names]
    size_bytes = sum(file.stat().st_size for file in files)
    # The agent deletes a draft of this name if the job is killed.
    draft = entry.with_suffix(f".{os.urandom(8).hex()}.incomplete")
    try:
        free_bytes = shutil.disk_usage(entry.parent).free
        if size_bytes > min(int(os.environ[TOKEN_CACHE_BYTES_VARIABLE]), free_bytes // 2):
            remark("The tokens are not cached: there is no room.")
            return
        draft.mkdir()
        for file in files:
            shutil.copyfile(file, draft / file.name)
        (draft / _RECORD).write_text(json.dumps(record | {"sha256": _checksums(files)}))
        draft.rename(entry)
    except OSError as error:
        if not entry.exists():
            remark(f"The tokens are not cached: {error.strerror}.")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _checksum_of_inputs(inputs: Inputs) -> str:
    tokenizer = sorted(path for path in inputs.tokenizer_dir.rglob("*") if path.is_file())
    templates = (path for path in tokenizer if path.name != "tokenizer.json")
    has_date = any(b"strftime_now" in path.read_bytes() for path in templates)
    readers = Path(__file__).parent, Path(gardu.files.__file__).parent
    made_from = {
        "data": [[path.name for path in inputs.data], _checksums(inputs.data)],
        "tokenizer": [[path.name for path in tokenizer], _checksums(tokenizer)],
        "options": inputs.options,
        "date": time.strftime("%F") if has_date else None,  # Some chat templates write it.
        "code": _checksums(sorted(path for folder in readers for path in folder.rglob("*.py"))),
        "libraries": [_version(name) for name in _LIBRARIES],
    }
    return hashlib.sha256(json.dumps(made_from, sort_keys=True).encode()).hexdigest()


def _checksums(files: Iterable[Path]) -> list[str]:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append(hashlib.file_digest(file, "sha256").hexdigest())
    return found


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None
