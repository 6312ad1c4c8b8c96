"""Names in a job's code that would work only on the customer's own machine."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path

from gardu.files.stray_files import is_clutter
from gardu_agent.storage import file_tree


def tidy(code: Path, spec_text: str) -> None:
    """Remove clutter, and compose accents, which macOS stores apart and keyboards type whole.

    A name stays as it is if the spec or a link spells it so.
    """
    paths = [Path(entry) for entry in file_tree.walk(code)]
    spelled = "\n".join([spec_text, *(os.readlink(path) for path in paths if path.is_symlink())])
    for path in reversed(paths):  # What a folder holds comes before the folder.
        composed = path.with_name(unicodedata.normalize("NFC", path.name))
        if is_clutter(path.name):
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                file_tree.remove(path)
        elif composed != path and path.name not in spelled and not os.path.lexists(composed):
            with suppress(OSError):  # A few letters grow, perhaps past the longest name.
                path.rename(composed)
