"""Finds, before the meter starts, a script whose name would work only on the customer's machine."""

import os
import re
import unicodedata
from pathlib import Path

from gardu_agent import trees
from gardu_agent.staging import StagingError

_SCRIPT = re.compile(r"""(?:^|(?<=[\s"';&|(]))[\w.][\w./\\-]*\.(?:py|sh)(?=$|[\s"';&|)])""")
_MOVES_ABOUT = re.compile(r"\b(cd|pushd|chdir|cp|mv|ln|git|tar|unzip)\b")


def require_scripts(command: str | list[str], code: Path) -> None:
    """Only where the code has a near match: a script may also be made by the command itself."""
    text = " ".join(command) if isinstance(command, list) else command
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    missing = [
        name
        for name in _SCRIPT.findall(text)
        if text.count(name) == 1 and not os.path.lexists(code / name)
    ]
    if not missing or _MOVES_ABOUT.search(text):
        return
    paths = [str(Path(entry).relative_to(code)) for entry in trees.walk(code)]
    by_spelling = {_folded(path): path for path in paths}
    top = [path for path in paths if "/" not in path]
    for name in missing:
        near = [name, f"{top[0]}/{name}"] if len(top) == 1 else [name]
        for found in filter(None, (by_spelling.get(_folded(path)) for path in near)):
            if found not in text.replace(name, ""):
                raise StagingError(
                    "bad_input",
                    f"the command names {name}, which is not in the code; write {found}",
                )


def _folded(path: str) -> str:
    """As Windows and macOS compare names."""
    plain = os.path.normpath(path.replace("\\", "/"))
    return unicodedata.normalize("NFC", plain).casefold()
