"""Names in a job's code that would work only on the customer's own machine."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from gardu.stray_files import is_clutter
from gardu_agent import trees

_SCRIPT = re.compile(r"""(?:^|(?<=[\s"';&|(]))[\w.][\w./\\-]*\.(?:py|sh)(?=$|[\s"';&|)])""")
_MOVES_ABOUT = re.compile(r"\b(cd|pushd|chdir|cp|mv|ln|git|tar|unzip)\b")


def tidy(code: Path, spec_text: str) -> None:
    """Remove clutter, and compose accents, which macOS stores apart and keyboards type whole.

    A name stays as it is if the spec or a link spells it so.
    """
    paths = [Path(entry) for entry in trees.walk(code)]
    spelled = "\n".join([spec_text, *(os.readlink(path) for path in paths if path.is_symlink())])
    for path in reversed(paths):  # What a folder holds comes before the folder.
        composed = path.with_name(unicodedata.normalize("NFC", path.name))
        if is_clutter(path.name):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                trees.remove(path)
        elif composed != path and path.name not in spelled and not os.path.lexists(composed):
            with suppress(OSError):  # A few letters grow, perhaps past the longest name.
                path.rename(composed)


def misspelled_script(command: str | list[str], code: Path) -> tuple[str, str] | None:
    """A script that the code lacks, and its near match. With none, the command may make it."""
    text = " ".join(command) if isinstance(command, list) else command
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    # A later name in a command is the first script's argument, to find or make as it likes.
    commands = re.split(r"[;&|\n]", text.replace("\\\n", " "))
    scripts = [first[0] for first in map(_SCRIPT.search, commands) if first]
    missing = [
        name for name in scripts if text.count(name) == 1 and not os.path.lexists(code / name)
    ]
    if not missing or _MOVES_ABOUT.search(text):
        return None
    paths = [str(Path(entry).relative_to(code)) for entry in trees.walk(code)]
    by_spelling = {_folded(path): path for path in paths}
    top = [path for path in paths if "/" not in path]
    # A command that names the top folder, as `env -C app` does, knows of it.
    is_wrapped = len(top) == 1 and not re.search(rf"\b{re.escape(top[0])}\b(?!\.py|\.sh)", text)
    for name in missing:
        near = [name, f"{top[0]}/{name}"] if is_wrapped else [name]
        for found in filter(None, (by_spelling.get(_folded(path)) for path in near)):
            if found not in text.replace(name, ""):
                return name, found
    return None


def _folded(path: str) -> str:
    """As Windows and macOS compare names."""
    plain = os.path.normpath(path.replace("\\", "/"))
    return unicodedata.normalize("NFC", plain).casefold()
