import gzip
import io
import random
import struct
import subprocess
import tarfile
import zipfile

import pytest

from gardu import InputError
from gardu.files import archive, archive_formats
from gardu.files.code_folder import choose_files, describe_left_out
from tests.support.processes import program


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def chosen(folder):
    return sorted(str(path.relative_to(folder)) for path in choose_files(folder).chosen)


def test_the_files_are_those_that_git_would_add(tmp_path):
    git = [program("git", "git"), "-c", "core.excludesFile=/dev/null"]
    subprocess.run([*git, "init", "-q", tmp_path], check=True)
    names = "a.py a.log keep.log top.txt sub/top.txt sub/a.log sub/b.tmp data/x data/keep.log"
    names += " build deep/build/x deep/er/c.bin private.key docs/a/b.md #odd"
    make(tmp_path / "job", dict.fromkeys(names.split(), ""))
    rules = {
        ".git/info/exclude": "*.key\n",
        ".gitignore": "*.log\n/job/top.txt\n",
        "job/.gitignore": "# note\n!keep.log\ndata/\nbuild/\ndeep/**/*.bin\ndocs/*\n\\#odd\n!\n",
        "job/sub/.gitignore": "!a.log\n*.tmp \n",
    }
    make(tmp_path, rules)
    listed = subprocess.check_output(
        [*git, "ls-files", "-o", "--exclude-standard"], cwd=tmp_path / "job", text=True
    )
    assert chosen(tmp_path / "job") == sorted(listed.split())
    assert {"keep.log", "sub/a.log", "build"} < set(listed.split())


def git(folder, *arguments):
    settings = "user.name=a", "user.email=a@example.com", "protocol.file.allow=always"
    options = [word for setting in settings for word in ("-c", setting)]
    command = [program("git", "git"), *options, *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def repository(folder, tracked, untracked=(), options=()):
    make(folder, tracked)
    git(folder, "init", "-q", *options)
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-qm", "Start")
    make(folder, dict.fromkeys(untracked, ""))


TRACKED = {".gitignore": "*.json\ndata/\n", "config.json": "", "data/sub/tiny.csv": ""}


@pytest.mark.parametrize("kind", ["plain", "index-4", "sha256", "work-tree"])
def test_a_tracked_file_goes_though_it_is_ignored(tmp_path, monkeypatch, kind):
    folder = tmp_path / "a"
    repository(folder, TRACKED, options=["--object-format=sha256"] * (kind == "sha256"))
    make(folder, {".git/info/exclude": "*.key"})
    if kind == "index-4":
        git(folder, "update-index", "--index-version=4")
    if kind == "work-tree":
        git(folder, "worktree", "add", folder := tmp_path / "b")
    make(folder, dict.fromkeys(["run.json", "a.key", "data/big/x", "data/sub/y", "new.py"], ""))
    listed = git(folder, "ls-files", "--cached", "--others", "--exclude-standard").split()
    monkeypatch.setenv("PATH", "")
    assert chosen(folder) == sorted(listed) == sorted([*TRACKED, "new.py"])
    assert choose_files(folder).left_out == ["a.key", "data/big/", "data/sub/y", "run.json"]
    assert chosen(folder / "data/sub") == ["tiny.csv", "y"]


def test_submodules_and_nested_repositories_have_their_own_tracked_files(tmp_path):
    repository(tmp_path / "library", {".gitignore": "*.bin", "a.bin": "", "a.json": ""})
    repository(top := tmp_path / "top", {".gitignore": "*.json"})
    git(top, "submodule", "add", tmp_path / "library", "sub")
    git(top, "commit", "-qm", "Add")
    git(top, "clone", tmp_path / "library", "nested")
    make(top, dict.fromkeys(["sub/b.bin", "sub/b.json", "nested/b.json"], ""))
    assert choose_files(top).left_out == ["nested/b.json", "sub/b.bin"]
    assert {"sub/a.bin", "sub/a.json", "nested/a.bin", "nested/a.json"} < set(chosen(top))
    git(tmp_path, "clone", top, "shallow")
    with pytest.raises(InputError, match="'sub' is a submodule with no files"):
        chosen(tmp_path / "shallow")


def test_the_users_own_ignore_file_and_a_file_system_that_ignores_case(tmp_path, monkeypatch):
    make(tmp_path, {"config/git/ignore": "*.pem"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HOME", str(tmp_path))
    repository(top := tmp_path / "top", TRACKED, ["a.pem", "B.JSON"])
    git(top, "config", "core.ignorecase", "true")
    assert chosen(top) == sorted(TRACKED)


def test_garduignore_leaves_out_even_a_tracked_file(tmp_path):
    untracked = [".DS_Store", "._a.jpg", ".gardu/credentials.json", "a/__pycache__/a.pyc"]
    repository(tmp_path, TRACKED | {".garduignore": b"# caf\xe9\ndata"}, untracked)
    assert describe_left_out(choose_files(tmp_path).left_out) == (
        "Left out of the upload: .DS_Store, ._a.jpg, .gardu/, data/, a/__pycache__/"
    )


def test_a_link_that_would_lead_nowhere_is_named(tmp_path):
    (tmp_path / "link").symlink_to("config.json")
    repository(tmp_path, TRACKED, ["run.json"])
    (tmp_path / "latest").symlink_to("run.json")
    with pytest.raises(InputError, match=r"latest is a link to .*run.json, which is left out"):
        chosen(tmp_path)
    git(tmp_path, "config", "core.symlinks", "false")
    (tmp_path / "link").unlink()
    git(tmp_path, "checkout", "link")
    with pytest.raises(InputError, match="'link' is a link that git wrote as text"):
        chosen(tmp_path)


def test_an_index_that_cannot_be_read_is_not_taken_for_empty(tmp_path):
    repository(tmp_path, TRACKED)
    git(tmp_path, "update-index", "--split-index")
    with pytest.raises(InputError, match="index is split"):
        chosen(tmp_path)
    make(tmp_path, {".git/index": "DIRC"})
    with pytest.raises(InputError, match="index cannot be read"):
        chosen(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_gitignore_saved_on_windows_still_keeps_secrets_out(tmp_path, encoding):
    make(
        tmp_path,
        {".gitignore": ".env\r\n*.pt\r\n".encode(encoding), ".env": "", "m.pt": "", "a": ""},
    )
    assert chosen(tmp_path) == [".gitignore", "a"]


def test_a_folder_that_its_repository_ignores_can_still_be_run(tmp_path):
    make(tmp_path, {".git/HEAD": "", ".gitignore": "*\n", "job/a.py": "", "job/env/pyvenv.cfg": ""})
    assert chosen(tmp_path / "job") == ["a.py"]


def packed(folder):
    buffer = io.BytesIO()
    archive.pack(folder, choose_files(folder).chosen, buffer, lambda _: None)
    return buffer.getvalue()


def test_a_folder_survives_the_trip_and_packs_the_same_each_time(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    make(source, {"run.sh": "echo", "données/" + "é" * 100: "x"})
    (source / "run.sh").chmod(0o4777)
    (source / "empty").mkdir()
    (source / "link").symlink_to(source / "run.sh")
    (tmp_path / "a.tgz").write_bytes(packed(source))
    archive.unpack(tmp_path / "a.tgz", target, 100)
    assert (target / "run.sh").stat().st_mode & 0o7777 == 0o755
    assert (target / "link").resolve() == target / "run.sh"
    assert packed(target) == packed(source)


def test_a_link_to_outside_the_folder_is_named(tmp_path):
    (tmp_path / "keys").symlink_to("/etc")
    with pytest.raises(InputError, match="keys is a link to outside"):
        packed(tmp_path)


def test_git_lfs_pointers_are_named_together(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    make(tmp_path / "code", {"a.txt": f"See {pointer}", "b.bin": pointer, "c.bin": pointer})
    (tmp_path / "a.tgz").write_bytes(packed(tmp_path / "code"))
    with pytest.raises(InputError, match=r"\(2 in all\): 'b\.bin', 'c\.bin';"):
        archive.check(tmp_path / "a.tgz", 1000)


def from_zip(folder, names, max_unpacked_bytes=100):
    with zipfile.ZipFile(folder / "a.zip", "w") as zipped:
        for name in names:
            zipped.writestr(name, "" if name.endswith("/") else "x")
    with (folder / "a.tgz").open("wb") as into:
        archive_formats.convert(folder / "a.zip", into, max_unpacked_bytes)
    return [name for name, _, _ in archive.entries(folder / "a.tgz", max_unpacked_bytes)]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["app/", "app/a.py", "app/é/b", "__MACOSX/app/._a.py"], ["a.py", "é/b"]),
        (["a.py", "src\\b.py"], ["a.py", "src/b.py"]),
        (["a.py"], ["a.py"]),
    ],
    ids=["finder", "powershell", "one-file"],
)
def test_a_zip_file_gives_the_projects_files(tmp_path, names, expected):
    assert from_zip(tmp_path, names) == expected


@pytest.mark.parametrize("names", [["..\\a"], ["/a"], [f"a{n}" for n in range(101)]])
def test_a_zip_file_stays_in_its_folder_and_its_limit(tmp_path, names):
    with pytest.raises(InputError, match=r"points outside|more than the limit"):
        from_zip(tmp_path, names)


def test_a_zip_files_directory_is_measured_before_it_is_read(tmp_path):
    size = 30_000_000
    with (tmp_path / "a.zip").open("wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(4 + size)
        file.write(struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, size, 4, 0))
    with pytest.raises(InputError, match="limit of 100000 files"):
        archive_formats.convert(tmp_path / "a.zip", io.BytesIO(), 100)


def test_a_zip_files_members_cannot_share_their_bytes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("a", bytes(1000))
        zipped.filelist *= 10
    with pytest.raises(InputError, match="its members overlap"):
        archive_formats.convert(tmp_path / "a.zip", io.BytesIO(), 10**6)


FILE, LINK, HARD = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
UNSAFE = {
    "dot-dot": [("../escaped", FILE, "")],
    "dot-dot-inside": [("a/../../escaped", FILE, "")],
    "absolute": [("{outside}/escaped", FILE, "")],
    "link-out": [("a", LINK, ".."), ("a/escaped", FILE, "")],
    "link-chain": [("a", LINK, "."), ("b", LINK, "a/.."), ("b/escaped", FILE, "")],
    "file-over-link": [("a", LINK, "."), ("b", LINK, "a/../escaped"), ("b", FILE, "")],
    "climb-through-link": [("a/b", LINK, ".."), ("c", LINK, "a/b/../escaped")],
    "absolute-link": [("a", LINK, "/etc")],
    "long-link": [("a", LINK, "x" * 5000)],
    "hard-link-out": [("a", HARD, "../a.tgz")],
    "device": [("a", tarfile.CHRTYPE, "")],
    "huge-header": [("a" * 100_000, FILE, "")],
    "too-much": [(f"file{n}", FILE, "") for n in range(20)],
}


@pytest.mark.parametrize("case", UNSAFE)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, case):
    file = tmp_path / "a.tgz"
    with tarfile.open(file, "w:gz") as tar:
        for name, kind, target in UNSAFE[case]:
            entry = tarfile.TarInfo(name.format(outside=tmp_path))
            entry.type, entry.linkname, entry.size = kind, target, 10 * (kind == FILE)
            tar.addfile(entry, io.BytesIO(bytes(10)))
    with pytest.raises(InputError):
        archive.check(file, 100)
    with pytest.raises(InputError):
        archive.unpack(file, tmp_path / "folder", 100)
    assert {path.name for path in tmp_path.iterdir()} <= {"a.tgz", "folder"}


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def with_bad_sparse_map(_):
    entry = tarfile.TarInfo("a")
    entry.pax_headers = {"GNU.sparse.map": "x,y"}
    return gzip.compress(entry.tobuf() + bytes(1024))


DAMAGE = {
    "truncated": lambda data: data[:-200],
    "flipped-bit": lambda data: flipped(data, len(data) // 2),
    "bad-header": lambda data: gzip.compress(flipped(gzip.decompress(data), 512)),
    "bad-sparse-map": with_bad_sparse_map,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_archive_is_refused(tmp_path, damage):
    make(tmp_path / "code", {"a": "", "b": random.Random(0).randbytes(100_000)})
    (tmp_path / "a.tgz").write_bytes(DAMAGE[damage](packed(tmp_path / "code")))
    with pytest.raises(InputError, match="not a whole"):
        archive.check(tmp_path / "a.tgz", 10**9)


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_header_that_claims_gigabytes_is_refused_unread(tmp_path, kind):
    header = tarfile.TarInfo("a")
    header.type, header.size = kind, 2**32
    (tmp_path / "code.tar.gz").write_bytes(gzip.compress(header.tobuf(tarfile.GNU_FORMAT)))
    with pytest.raises(InputError, match="oversized header"):
        archive.check(tmp_path / "code.tar.gz", 2**20)


def test_a_sparse_file_cannot_lead_the_reader_backwards(tmp_path):
    hidden, first, back = map(tarfile.TarInfo, ("hidden", "first", "back"))
    first.size = 3 * tarfile.BLOCKSIZE
    back.type, back.size = tarfile.GNUTYPE_SPARSE, -4 * tarfile.BLOCKSIZE
    inside = hidden.tobuf(tarfile.GNU_FORMAT).ljust(first.size, b"\0")
    data = first.tobuf(tarfile.GNU_FORMAT) + inside + back.tobuf(tarfile.GNU_FORMAT)
    (tmp_path / "code.tar.gz").write_bytes(gzip.compress(data))
    names = []
    with pytest.raises(InputError):
        names.extend(name for name, _, _ in archive.entries(tmp_path / "code.tar.gz", 2**20))
    assert "hidden" not in names
