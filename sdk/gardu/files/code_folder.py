"""The files of a folder on this machine that go with a job."""

import os
from pathlib import Path

from gardu.errors import InputError
from gardu.files import code_rules
from gardu.files.code_rules import Choice
from gardu.files.git_repository import Repository

_MOST_NAMED = 12


def choose_files(folder: Path) -> Choice:
    folder = folder.resolve()
    if not folder.is_dir():
        raise InputError(f"code: {folder} is not a folder")
    try:
        choice = code_rules.choose(_OnDisk(), folder)
    except InputError as error:
        raise InputError(f"code: {error}") from None
    for link in filter(Path.is_symlink, choice.chosen):
        _require_target(link, folder, choice.left_out)
    return choice


def describe_left_out(names: list[str]) -> str:
    """Those nearest the top come first, and caches last."""
    ordered = sorted(names, key=lambda name: ("__pycache__" in name, name.rstrip("/").count("/")))
    shown = [name if name.isprintable() else ascii(name) for name in ordered[:_MOST_NAMED]]
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"Left out of the upload: {', '.join(shown)}{more}"


def _require_target(link: Path, folder: Path, left_out: list[str]) -> None:
    target = Path(os.path.realpath(link))
    if target.exists() and any(target.is_relative_to(folder / name) for name in left_out):
        raise InputError(
            f"code: {link} is a link to {target}, which is left out of the upload; "
            "list the link in .garduignore, or stop ignoring its target"
        )


class _OnDisk:
    def children(self, folder: Path) -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return {
                entry.name: entry.is_dir(follow_symlinks=False)
                for entry in entries
                if entry.is_symlink() or entry.is_dir() or entry.is_file()  # Not a socket.
            }

    def exists(self, path: Path) -> bool:
        return path.exists()

    def read(self, file: Path) -> bytes | None:
        return file.read_bytes() if file.is_file() else None

    def users_ignore_file(self, repository: Repository) -> Path | None:
        from dulwich.config import ConfigFile, StackedConfig
        from dulwich.ignore import default_user_ignore_filter_path

        try:
            configs = StackedConfig.default_backends()
            if repository.config_file.is_file():
                configs.insert(0, ConfigFile.from_path(repository.config_file))
        except ValueError as error:
            raise InputError(f"git's configuration cannot be read: {error}") from None
        name = default_user_ignore_filter_path(StackedConfig(configs))
        return repository.top / os.path.expanduser(name)
