"""The command of `gardu run SCRIPT`, and of `gardu run -- COMMAND`."""

import codecs
import os
import re
import shlex
from pathlib import Path

from gardu.errors import InputError
from gardu.files.text import decode_text
from gardu.spec import sbatch_directives
from gardu.spec.sbatch import BatchScript
from gardu.terminal import tell

_SLURM_SUFFIXES = {".sbatch", ".slurm"}
_SHELL_SUFFIXES = {".sh", ".bash", *_SLURM_SUFFIXES}
_SPEC_SUFFIXES = {".yaml", ".yml", ".json"}
_OF_WINDOWS = {".bat", ".cmd", ".ps1"}
_SHELL_LINE = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
# `env` and an argv list take the same ones, so an argument means the same for any script.
_JOBS_VARIABLE = re.compile(r"(\$GARDU_\w+|\$\{GARDU_\w+\})", re.ASCII)


def require_a_file(file: Path, arguments: list[str]) -> None:
    """Names the slips of a command line. Any other missing file is its reader's to report."""
    if file.is_file():
        return
    for count in range(1, len(arguments) + 1):
        if os.path.isfile(whole := " ".join([str(file), *arguments[:count]])):
            raise InputError(f'{file}: no such file; put a name with spaces in quotes: "{whole}"')
    script = next((name for name in arguments if is_script(Path(name))), None)
    if script and not file.suffix:
        raise InputError(f"{file}: no such file; give the script alone: gardu run {script}")
    if arguments and not file.suffix:
        whole = shlex.join([str(file), *arguments])
        raise InputError(f"{file}: no such file; put a command after '--': gardu run -- {whole}")
    if is_script(file):
        raise InputError(f"{file}: no such file")


def is_script(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in _SPEC_SUFFIXES:
        return False
    return suffix in {".py", ".ipynb", *_SHELL_SUFFIXES, *_OF_WINDOWS} or bool(_first_line(file))


def starts_a_command(word: str) -> bool:
    """Whether the first word after `--` is a program or a shell line, not a spec or a script."""
    file = Path(word)
    if file.is_absolute() and not file.suffix and str(file.parent) in os.get_exec_path():
        return True  # Such as /usr/bin/torchrun, which is a script too.
    is_a_job = file.suffix.lower() in _SPEC_SUFFIXES or is_script(file)
    if os.path.isfile(file):
        return not is_a_job and os.access(file, os.X_OK)
    return not is_a_job or len(word.split()) > 1


def inline(words: list[str], folder: Path) -> dict[str, object]:
    """The job's name and command. One word is a shell line, and several are an argv."""
    if len(words) > 1 and re.match(r"\w+=", words[0]):
        raise InputError(f"{words[0]}: set a variable with --env, before '--'")
    if words[0].startswith("-"):
        raise InputError(f"{words[0]}: Gardu's own options go before '--'")
    _require_uploaded(words, folder)
    pieces = " ".join(words).split()
    script = next((piece for piece in pieces if piece.endswith((".py", ".sh"))), None)
    name = Path(script).stem if script else Path(pieces[0] if pieces else "").name
    return {"name": name[:100] or "job", "command": words[0] if len(words) == 1 else words}


def command(file: Path, arguments: list[str], folder: Path) -> str | list[str]:
    """`folder` is the one that is uploaded, in which the job starts."""
    suffix, first_line = file.suffix.lower(), _first_line(file)
    if suffix in _OF_WINDOWS:
        raise InputError(f"{file}: jobs run on Linux; write it as a shell script")
    if suffix == ".ipynb":
        raise InputError(f"{file}: open it with 'gardu notebook', or export it as a .py script")
    place = file.parent.resolve() / file.name
    if not place.is_relative_to(folder.resolve()):
        raise InputError(f"{file}: is outside {folder}, the folder to upload")
    _require_uploaded(arguments, folder)
    name = place.relative_to(folder.resolve()).as_posix()
    name = f"./{name}" if name.startswith(("-", "~")) else name
    is_python = suffix == ".py" or b"python" in first_line
    is_shell = not is_python and (not first_line or _SHELL_LINE.match(first_line))
    if not is_shell and re.search(rb"(?m)^#SBATCH", file.read_bytes()):
        raise InputError(f"{file}: #SBATCH lines are read only in a shell script; move them to one")
    if is_python:
        # Without `--`, torchrun would read the script's options as abbreviations of its own.
        return ["torchrun", "--", name, *arguments]
    if not is_shell:
        return [f"./{name}", *arguments]
    return _shell_script(_text_of(file), name, arguments)


def is_for_slurm(file: Path) -> bool:
    return file.suffix.lower() in _SLURM_SUFFIXES or sbatch_directives.has_any(_text_of(file))


def with_directives(file: Path, flags: dict[str, object]) -> dict[str, object]:
    """The job's fields, from its `#SBATCH` lines and then the flags. Tells what is left out."""
    try:
        script = BatchScript(_text_of(file), flags, name=file.stem[:100])
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    for note in script.notes:
        tell(f"{file}: {note}")
    return script.fields


def _text_of(file: Path) -> str:
    text = decode_text(file.read_bytes())
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def _first_line(file: Path) -> bytes:
    """Its `#!` line, if it has one."""
    if not os.path.isfile(file):
        return b""
    with file.open("rb") as content:
        line = content.readline(256).removeprefix(codecs.BOM_UTF8)
    return line.splitlines()[0] if line.startswith(b"#!") else b""


def _require_uploaded(arguments: list[str], folder: Path) -> None:
    for argument in arguments:
        path = argument.rpartition("=")[2]
        is_here = not os.path.isabs(path) and os.path.isfile(path)
        if is_here and not (folder / path).exists():
            raise InputError(
                f"the job starts in {folder}, and would not find {path}; "
                "add '--code .' to upload the current folder"
            )


def _shell_script(text: str, name: str, arguments: list[str]) -> str:
    """The script becomes the command, so that it stops at its first failure and names the line."""
    # A command has no file, so these are what tell a script where it is.
    text = re.sub(r"(\$\{?)BASH_SOURCE(\[0\]|\b(?!\[))", r"\g<1>0", text)
    start = f"BASH_ARGV0={shlex.quote(name)}; " * bool(re.search(r"\$\{?0", text))
    start += f"set -- {' '.join(map(_quoted, arguments))}; " * bool(arguments)
    if start and text.startswith("#SBATCH"):  # A directive must start its line.
        start += "\n"
    return start + text


def _quoted(argument: str) -> str:
    pieces = _JOBS_VARIABLE.split(argument)
    quoted = (f'"{piece}"' if n % 2 else shlex.quote(piece) for n, piece in enumerate(pieces))
    return "".join(quoted)
