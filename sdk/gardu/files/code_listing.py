"""The upload's rules over a list of paths, so that a browser sends only the files that go.

It is also a program, from JSON to JSON, since a pattern can take any time to match.
"""

import base64
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from gardu.files import code_rules
from gardu.files.git_repository import Repository
from gardu.messages import message_of

_TOP = Path("/")
_ANYWHERE = (".gitignore", code_rules.OWN_IGNORE_FILE, ".git")
_IN_A_GIT_FOLDER = ("index", "config", "commondir", "exclude")


def rule_files(paths: Iterable[str]) -> list[str]:
    """Those whose contents decide."""
    found = []
    for path in paths:
        *folders, name = path.split("/")
        if name in _ANYWHERE or (".git" in folders and name in _IN_A_GIT_FOLDER):
            found.append(path)
    return found


class _Listed:
    def __init__(self, paths: Iterable[str], contents: Mapping[str, bytes]) -> None:
        self._contents = {_TOP / path: content for path, content in contents.items()}
        self._folders: dict[Path, dict[str, bool]] = {_TOP: {}}
        for name in paths:
            path, is_folder = _TOP / name, False
            while path != _TOP:
                siblings = self._folders.setdefault(path.parent, {})
                if siblings.get(path.name):
                    break
                siblings[path.name] = is_folder
                path, is_folder = path.parent, True

    def children(self, folder: Path) -> dict[str, bool]:
        return self._folders[folder]

    def exists(self, path: Path) -> bool:
        return path.name in self._folders.get(path.parent, ())

    def read(self, file: Path) -> bytes | None:
        return self._contents.get(file)

    def users_ignore_file(self, repository: Repository) -> None:
        """A browser shows nothing outside the folder."""


def main() -> None:
    asked = json.load(sys.stdin.buffer)
    try:
        contents = {path: base64.b64decode(text) for path, text in asked["contents"].items()}
        choice = code_rules.choose(_Listed(asked["paths"], contents), _TOP)
    except ValueError as error:  # An InputError, or bad base64.
        json.dump({"problem": message_of(error).to_json()}, sys.stdout)
        return
    chosen = [str(path.relative_to(_TOP)) for path in choice.chosen]
    json.dump({"chosen": chosen, "left_out": choice.left_out}, sys.stdout)


if __name__ == "__main__":
    main()
