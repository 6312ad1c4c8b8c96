import gzip
import io
import random
import subprocess
import tarfile

import pytest

from gardu import InputError, archive
from gardu.code_folder import files_to_upload
from gardu.models import Output
from gardu.transfers import local_names
from tests.support.processes import program


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def chosen(folder):
    return sorted(str(path.relative_to(folder)) for path in files_to_upload(folder))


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
    archive.pack(folder, files_to_upload(folder), buffer, lambda _: None)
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


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([(0, "a", "x"), (1, "b", "y"), (1, "a", "x")], ["a", "b"]),
        ([(0, "a", "x"), (1, "a", "y")], ["node-0/a", "node-1/a"]),
        ([(0, "a", "x"), (1, "a/b", "y")], ["node-0/a", "node-1/a/b"]),
    ],
)
def test_no_nodes_output_overwrites_anothers(files, expected):
    outputs = [
        Output(id="", node_rank=r, path=p, sha256=digest, size_bytes=1) for r, p, digest in files
    ]
    assert sorted(local_names(outputs)) == expected
