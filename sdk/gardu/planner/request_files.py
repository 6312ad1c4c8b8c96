"""Requests and configurations that lie on the user's own machine."""

import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from gardu.errors import FieldError, InputError
from gardu.files.text import decode_text
from gardu.planner import hub, subjects
from gardu.spec.fields import TypedFloat
from gardu.spec.loading import MAX_SPEC_BYTES, read_bounded, resolved
from gardu.spec.yaml_tree import read_tree

MAX_FILE_BYTES = 16 * 2**20


def read(path: Path) -> object:
    """JSON, or YAML up to a spec's size, since that is read far more slowly."""
    data = read_bounded(path, MAX_FILE_BYTES)
    try:
        text = decode_text(data)
        try:
            return json.loads(text, parse_float=TypedFloat, object_pairs_hook=_each_key_once)
        except (ValueError, RecursionError) as error:
            if len(data) > MAX_SPEC_BYTES:
                raise InputError(f"is not JSON: {error}") from None
        return resolved(read_tree(text).root)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def with_local_model(request: Mapping[str, Any], beside: Path) -> dict[str, Any]:
    """A server cannot read this machine's files, and has no token for a gated model."""
    model = request.get("model")
    if not isinstance(model, str):
        return dict(request)
    path = beside / os.path.expanduser(model.strip().replace("\\", "/"))
    file = path if path.suffix.lower() == ".json" else path / "config.json"
    if os.path.isfile(file):
        config = read(file)
        if not isinstance(config, dict):
            raise InputError(f"model: {file} is not a config.json")
        folder = Path(os.path.relpath(file.parent)).as_posix()
        # Only a folder below this one can go with a job's code.
        has_weights = folder.split("/")[0] not in (".", "..") and file.name == "config.json"
        return {**request, "model": config | {"name": f"./{folder}" if has_weights else None}}
    if hub_id := subjects.unknown_hub_id(model):
        return {**request, "model": _hub_config(hub_id) | {"name": hub_id}}
    return dict(request)


def _each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


@cache
def _hub_config(hub_id: str) -> dict[str, Any]:
    """Hugging Face's own cache comes first, so a model that was downloaded needs no network."""
    home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    folder = Path(os.environ.get("HF_HUB_CACHE") or home / "hub")
    for file in folder.glob(f"models--{hub_id.replace('/', '--')}/snapshots/*/config.json"):
        if isinstance(config := read(file), dict):
            return config
    url = os.environ.get("HF_ENDPOINT") or hub.HUB_URL
    try:
        return hub.fetch_config(hub_id, url, os.environ.get("HF_TOKEN"))
    except FieldError as error:
        raise error.within("model") from None
