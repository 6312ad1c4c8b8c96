"""`prepare` runs once on each node before the meter starts, with no GPU. `run` is each rank."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from gardu.errors import InputError
from gardu.messages import message_of
from gardu.protocol.agent import BAD_INPUT_EXIT_CODE, OPTIONS_VARIABLE, REFUSAL_FILE
from gardu.spec.recipes import catalogue


def main(stage: str) -> None:
    recipe = catalogue.stored(json.loads(os.environ[OPTIONS_VARIABLE]))
    if cache_dir := os.environ.get("GARDU_MODEL_CACHE_DIR"):
        os.environ["HF_HOME"] = cache_dir
    if stage == "run":
        os.environ["HF_HUB_OFFLINE"] = "1"  # Nothing is downloaded on the meter.
    try:
        module = import_module(f"{__package__}.{recipe.name.replace('-', '_')}")
        getattr(module, stage)(recipe)
    except InputError as error:
        if stage == "prepare":  # The agent makes it the job's reason.
            with suppress(OSError):  # The job's `env` may have moved HOME. The log says it too.
                (Path.home() / REFUSAL_FILE).write_text(json.dumps(message_of(error).to_json()))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT_EXIT_CODE)


if __name__ == "__main__":
    main(sys.argv[1])
