import time

import pytest

from gardu import InputError, load_spec
from gardu.cli.secrets import read_secret
from gardu.spec import requirements, requirements_file
from gardu.spec.loading import load_pool
from tests.support.processes import ROOT

POOL = "name: p\ngpu_type: h100\ngpus_per_node: 8\n"
HOST = "ssh: {hosts: [{address: a, host_key: 'a ssh-ed25519 AAAAx root@a'}]}\n"


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/pools/*")), ids=lambda file: file.stem)
def test_an_example_pool_reads_the_same_as_windows_saves_it(file, tmp_path):
    text = file.read_text().replace("\n", "\r\n")
    assert load_pool(saved(tmp_path, "p.yaml", text, "utf-16")) == load_pool(file)


def test_a_host_key_is_taken_from_a_line_of_known_hosts(tmp_path):
    pool = load_pool(saved(tmp_path, "p.yaml", f"{POOL}provider: SSH\n{HOST}"))
    assert (pool.host_names, pool.ssh.hosts[0].host_key) == (["a"], "ssh-ed25519 AAAAx")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("provider: aws", "line 4: provider: must be 'ssh', "),
        ("provider: ssh", "ssh.hosts: is required"),
        ("provider: slurm", "max_nodes: is required"),
        (f"provider: ssh\n{HOST}min_nodes: 2", "line 6: min_nodes: is more than"),
        (f"provider: ssh\n{HOST.replace('AAAAx', '')}", "host_key: is not a public key"),
        (f"provider: ssh\n{HOST}credentials: {{password: x}}", "ssh has no 'password'"),
        (f"provider: slurm\nmax_nodes: 1\n{HOST}", "ssh: does not apply to the provider slurm"),
        ("provider: slurm\nmax_nodes: 1\nruntime: process", "runtime: does not apply"),
        ("provider: kubernetes\nmax_nodes: 1", "image: is required"),
        ("provider: command\nmax_nodes: 1\ncommand: {program: ../x}", "may hold only letters"),
        ("provider: manual\npower_budget_watts: 900", "gpu_watts: is required"),
        ("provider: manual\npower_budget_watts: 10.000", "must be a whole number"),
        ("provider: manual\nidle_time: 5m", "did you mean 'idle_timeout'"),
    ],
)
def test_a_bad_pool_names_its_mistake(tmp_path, lines, message):
    with pytest.raises(InputError) as raised:
        load_pool(saved(tmp_path, "p.yaml", POOL + lines))
    assert message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_is_read_as_pip_writes_it(tmp_path, encoding):
    text = (
        "# Pinned\r\n\r\npeft\\\r\n==0.17\r\n"
        "  tqdm ; python_version > '3'  # why\r\ngit+https://example.com/a.git#egg=a"
    )
    saved(tmp_path, "requirements.txt", text, encoding)
    spec = load_spec(saved(tmp_path, "j.yaml", "command: x\nrequirements: [requirements.txt, a]"))
    assert spec.requirements == [
        *("peft==0.17", "tqdm ; python_version > '3'"),
        *("git+https://example.com/a.git#egg=a", "a"),
    ]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("numpy, a[b,c]>=1,<2 ,d", ["numpy", "a[b,c]>=1,<2", "d"]),
        ("a== v1", ["a== v1"]),
        ("numpy a==1", ["numpy", "a==1"]),
        (
            "[a >= 1,<2, ruamel.yaml, zope.interface]",
            ["a >= 1,<2", "ruamel.yaml", "zope.interface"],
        ),
        ("|\n  -e .\n  # why\n  a; os_name in 'x,y'\n", ["-e .", "a; os_name in 'x,y'"]),
        ("src\\plain.in", ["a", "b"]),
        ("src/pyproject.toml", ["a>=1"]),
        ("src/pyproject.toml[all]", ["a>=1", "b", "c ; os_name == 'nt'"]),
        ("src/locked.txt\ncode: src", ["./locked.txt"]),
        ("locked.txt\ncode: src", ["./locked.txt"]),
        ("locked.txt\ncode: code_0123456789abcdef", ["./locked.txt"]),
    ],
)
def test_requirements_as_people_list_them(tmp_path, typed, expected):
    (folder := tmp_path / "src").mkdir()
    saved(tmp_path, "base.txt", "a")
    saved(folder, "plain.in", "-r ../base.txt\nb")
    saved(folder, "locked.txt", "a==1 \\\n  --hash=sha256:ab")
    extras = "all = ['my_app[b]', \"my-app[c]; os_name == 'nt'\"]\nb = ['b']\nc = ['c']"
    project = "[project]\nname = 'My.App'\ndependencies = ['a>=1']\n"
    saved(folder, "pyproject.toml", f"{project}[project.optional-dependencies]\n{extras}")
    spec = load_spec(saved(tmp_path, "j.yaml", f"command: x\nrequirements: {typed}"))
    assert spec.requirements == expected


@pytest.mark.parametrize("filler", [" ", ",a", "["])
def test_a_long_requirement_holds_up_neither_the_server_nor_the_agent(tmp_path, filler):
    line = f"a{filler * 40_000}b="
    saved(tmp_path, "r.txt", f"a{filler * 40_000}@")
    started = time.thread_time()
    requirements.entries([line])
    [read] = requirements_file.read(["-r r.txt"], tmp_path, is_confined=True).lines
    assert not read.is_on_an_index
    assert time.thread_time() - started < 5
    with pytest.raises(InputError, match="longer than 100000 bytes"):
        requirements.entries([line] * 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("requirements: absent.txt", "absent.txt cannot be read"),
        ("requirements: r.txt", "r.txt: line 2: 'base.txt' is a file; write '-r' before it"),
        ("requirements: [a, setup.py]", "line 2: requirements: 'setup.py' is not a list"),
        ("requirements: pip install a", "is a command; list only its packages"),
        ("requirements: loop.txt", "'loop.txt' includes itself"),
        ("requirements: e.txt\ncode: src", "'../e.txt' is outside the code folder"),
        ("requirements: pyproject.toml[gpu]", "pyproject.toml has no extra 'gpu'"),
        ("requirements: pyproject.toml", "takes 'mine' from tool.uv.sources"),
        ("image: --privileged", "line 2: image: is not an image's name"),
        ("image: oci-archive:/etc/x", "is not an image's name"),
        ("registry_secret: A", "name the 'image' too"),
        ("secrets: A\nenv: {A: b}", "'A' is also set as a variable"),
    ],
)
def test_bad_software_is_named(tmp_path, line, message):
    saved(tmp_path, "r.txt", "a\nbase.txt\n")
    saved(tmp_path, "loop.txt", "-r loop.txt")
    saved(tmp_path, "e.txt", "-e .")
    project = "[project]\ndependencies = ['Mine']\n[tool.uv.sources]\nmine = {path = '../mine'}"
    saved(tmp_path, "pyproject.toml", project)
    (tmp_path / "src").mkdir()
    with pytest.raises(InputError) as raised:
        load_spec(saved(tmp_path, "j.yaml", f"command: x\n{line}"))
    assert message in str(raised.value)


def test_a_secret_from_a_file_loses_only_what_its_editor_added(tmp_path):
    assert read_secret(saved(tmp_path, "a", "hf_abc \r\n", "utf-8-sig")) == "hf_abc"
    assert read_secret(saved(tmp_path, "b", "-a-\r\n b\r\n", "utf-16")) == "-a-\n b\n"


def test_a_secret_with_a_stray_byte_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1 is not UTF-8"):
        read_secret(saved(tmp_path, "a", "sandé", "cp1252"))
