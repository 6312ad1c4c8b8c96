import json
import re

import pytest

from gardu import InputError, JobSpec, load_spec

CLEAN = """\
name: café
command: torchrun train.py --epochs 3
nodes: 2
gpu_type: h200
env:
  PYTHON: 3.10
  CODE: 007
  FLAG: no
max_runtime: 2h
max_cost_idr: 1500000
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        file = tmp_path / "job.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(file, **overrides)

    return load


def test_the_clean_file(load):
    assert load(CLEAN).model_dump(exclude_unset=True) == {
        "name": "café",
        "command": "torchrun train.py --epochs 3",
        "nodes": 2,
        "gpu_type": "h200",
        "env": {"PYTHON": "3.10", "CODE": "007", "FLAG": "no"},
        "max_runtime": 7200,
        "max_cost_idr": 1_500_000,
    }


SAVED_OTHERWISE = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-no-bom": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "env-as-list": re.sub(r"  (\w+): ", r"  - \1=", CLEAN),
    "env-as-list-of-pairs": CLEAN.replace("  ", "  - "),
    "env-as-in-kubernetes": re.sub(r"  (\w+): ", r"  - name: \1\n    value: ", CLEAN),
    "env-as-dotenv": re.sub(r"  (\w+): (.*)", r'  export \1="\2"', CLEAN).replace("env:", "env: |"),
    "command-as-one-item": re.sub("command: (.*)", r"command: [\1]", CLEAN),
    "no-break-spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "no-break-space-after-key": CLEAN.replace(": ", ":\xa0"),
    "tabs": CLEAN.replace("  ", "\t"),
    "markdown-fence": f"```yaml\n{CLEAN}```\n",
    "document-marks": f"---\n{CLEAN}---\n",
    "upper-case-type": CLEAN.replace("h200", "H200"),
    "rupiah": CLEAN.replace("1500000", "Rp1.500.000"),
    "bare-thousands": CLEAN.replace("1500000", "1.500.000"),
    "juta": CLEAN.replace("1500000", "1,5jt"),
    "quoted-count": CLEAN.replace("nodes: 2", 'nodes: "2"'),
    "empty-keys": CLEAN + "region:\nlabels: ~\n",
}


@pytest.mark.parametrize("variant", SAVED_OTHERWISE)
def test_a_file_as_people_save_it_means_the_same(load, variant):
    assert load(SAVED_OTHERWISE[variant]) == load(CLEAN)


def test_json_with_a_comment_tabs_and_escapes(load):
    spec = load(
        "// mine\n" + json.dumps({"command": ["echo", "😀", 1], "max_cost_idr": None}, indent="\t")
    )
    assert (spec.command, spec.max_cost_idr) == (["echo", "😀", "1"], None)


def test_a_bare_amount_keeps_its_thousands(load):
    assert load("command: x\nmax_cost_idr: 500.000").max_cost_idr == 500_000


def test_every_scalar_in_env_stays_as_typed(load):
    typed = ["1e-4", "0x1F", "True", "null", "~", "", "1_000", "2027-01-01", "12:30", ".inf"]
    lines = "".join(f"  V{n}: {value}\n" for n, value in enumerate(typed))
    assert list(load(f"command: x\nenv:\n{lines}").env.values()) == typed


def test_anchors_and_merges(load):
    spec = load("command: x\nlabels: &base {A: 1, B: 2}\nenv:\n  <<: *base\n  B: 3")
    assert spec.env == {"A": "1", "B": "3"}


def test_overrides_replace_fields_and_add_to_env(load):
    spec = load(CLEAN, nodes=4, env={"FLAG": "yes"})
    assert (spec.nodes, spec.env) == (4, {"PYTHON": "3.10", "CODE": "007", "FLAG": "yes"})


def test_a_variable_on_the_command_line_adds_to_a_list_of_them(load):
    assert load("command: x\nenv: [A=1=2, B=]", env={"C": "3"}).env == {
        "A": "1=2",
        "B": "",
        "C": "3",
    }


def test_names_may_be_listed_with_commas(load):
    spec = load("command: x\nsecrets: A, B\nvolumes: ['a:ro,b']\nafter: |\n  job_1\n  job_2\n")
    assert (spec.secrets, spec.volumes, spec.after) == (
        ["A", "B"],
        ["a:ro", "b"],
        ["job_1", "job_2"],
    )


def test_paths_may_be_written_as_on_windows(load):
    spec = load("command: x\ncode: .\\src\ninputs: data\\*.txt")
    assert (spec.code, spec.inputs) == ("./src", "data/*.txt")


COMMANDS = {
    "no-break-space-in-a-block": ("|\n  a:_b\n  -_c\n  _d\n", "a:_b\n-_c\n_d\n"),
    "no-break-space-starts-a-block": ("|-\n  _a\n  b\nnodes:_1", "_a\nb"),
    "block-indented-by-no-break-spaces": ("|\n__a:_b\n\n___c\n", "a:_b\n\n_c\n"),
    "block-indented-by-tabs": ("|\n\tcat <<-E\n\t\ta\n", "cat <<-E\n\ta\n"),
    "no-break-space-in-quotes": ('"a\n  b:_c\n  _d"', "a b:_c _d"),
    "no-break-space-in-items": ("\n_-_sh\n_-_'a:_b'\n_-_|\n__-_c\n", ["sh", "a:_b", "-_c\n"]),
    "script": ("\n- pip list\n- python a.py | tee log", "pip list\npython a.py | tee log"),
    "script-after-a-bare-word": ("[nvidia-smi, python a.py]", "nvidia-smi\npython a.py"),
    "script-with-anchors": ("[[cd a, ls], ./b.sh --fast]", "cd a\nls\n./b.sh --fast"),
    "argv": ("[bash, -c, python a.py]", ["bash", "-c", "python a.py"]),
    "argv-with-text": ("[echo, python is here]", ["echo", "python is here"]),
    "argv-with-a-space-in-its-path": ("[./my tools/a.sh, -v]", ["./my tools/a.sh", "-v"]),
    "argv-with-a-prompt": ("[./draw, cat on a mat]", ["./draw", "cat on a mat"]),
    "folded-before-a-value": (
        ">-\n  python a.py --text\n  cat naps",
        "python a.py --text cat naps",
    ),
    "folded": (
        ">-\n  python a.py\n  --lr 1 &&\n  python b.py",
        "python a.py --lr 1 && python b.py",
    ),
    "folded-and-indented": (">-\n  python a.py\n    --lr 1\n    -v", "python a.py --lr 1 -v"),
    "folded-with-backslashes": (">-\n  python a.py \\\n  --lr 1", "python a.py \\\n--lr 1"),
    "folded-after-a-wrapper": (">-\n  nsys profile\n  python a.py", "nsys profile python a.py"),
}


@pytest.mark.parametrize("case", COMMANDS)
def test_a_command_means_what_was_typed(load, case):
    typed, expected = json.loads(json.dumps(COMMANDS[case]).replace("_", "\xa0"))
    assert load(f"command: {typed}").command == expected


def test_a_stored_command_that_could_never_run_still_opens():
    command = ["python a.py", "--lr", "1"]
    assert JobSpec(command=command).command == command


LAUGHS = "a0: &a0 [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"a{n}: &a{n} [{','.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)
REFUSED = {
    "mistyped-key": ("command: x\n\ngpu_per_node: 2", "line 3: gpu_per_node: .*'gpus_per_node'"),
    "mistyped-command": ("comand: x", "line 1: comand: .*'command'"),
    "no-command": ("name: a", "command: is required"),
    "twice": ("command: x\nnodes: 1\nnodes: 2", "line 3: nodes: is already set on line 2"),
    "zero-nodes": ("command: x\nnodes: 0", "line 2: nodes: must be greater than or equal to 1"),
    "word-for-number": ("command: x\nnodes: true", "line 2: nodes: must be a whole number"),
    "ambiguous-money": ("command: x\nmax_cost_idr: 2M", "line 2: max_cost_idr: .*ambiguous"),
    "bad-duration": ("command: x\nmax_runtime: soon", "line 2: max_runtime: .*not a duration"),
    "reserved-variable": (
        "command: x\nenv:\n  A: 1\n  NODE_RANK: 1",
        "line 4: env.NODE_RANK: is set by",
    ),
    "nested-variable": ("command: x\nenv:\n  A: [1]", "line 3: env.A: must be a valid string"),
    "variable-with-no-value": ("command: x\nenv: [A]", "line 2: env: 'A' has no value"),
    "variable-twice": ("command: x\nenv: [A=1, A=2]", "line 2: env: 'A' is given twice"),
    "variables-on-a-line": (
        "command: x\nenv: A=1,B=2",
        "line 2: env: needs one NAME=VALUE on each",
    ),
    "line-and-arguments": ("command: [python a.py, --lr, 1]", "mixes a shell line with"),
    "lines-or-arguments": ("command: [./setup.sh, python a.py]", "may be a second command"),
    "lines-after-an-echo": ("command: [./setup.sh, echo ok, python a.py]", "'python a.py' may be"),
    "argv-with-and": ("command: [python, a.py, '&&', python, b.py]", "'python b.py' may be"),
    "outputs-with-commas": ("command: x\noutputs: a.pt,b.pt", "holds several patterns"),
    "folded-commands": (
        "command: >\n  echo a\n  python a.py",
        "line 1: command: YAML joins 'python",
    ),
    "commands-with-no-bar": ("command:\n  cd src\n  python a.py", "write 'command: \\|'"),
    "stray-byte": (CLEAN.encode().replace(b"h200", b"h\x92"), "line 4: the byte 0x92 is not UTF-8"),
    "windows-1252": (CLEAN.encode("cp1252"), "line 1: .* save the file as UTF-8"),
    "nul": ('command: "a\\0b"', "line 1: command: holds a NUL"),
    "tabs-and-spaces": ("env:\n  A: 1\nlabels:\n\tB: 1", "line 4: .*tab"),
    "colon": ("command: echo a: b", "line 1: .*quotes"),
    "open-quote": ('command: "x\nnodes: 2', "starts on line 1"),
    "tag": ("command: !!python/object/apply:os.system [x]", "line 1: the tag"),
    "two-jobs": ("command: x\n---\ncommand: y", "line 3: a second document"),
    "empty": ("# nothing\n", "is not a job spec"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0", "line 1: the byte 0x89 is not UTF-8"),
    "deep": ("[" * 100_000, "limit of 16 levels"),
    "laughs": (LAUGHS, "limit of 5000 values"),
    "aliases": ("a: &a x\nb: [" + "*a," * 101 + "]", "limit of 100 aliases"),
    "self-alias": ("a: &a [*a]", "names nothing above"),
    "huge": ("#" * 300_000, "limit of 256 KiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_file_the_line_and_the_cause(load, case):
    content, complaint = REFUSED[case]
    with pytest.raises(InputError, match=rf"job\.yaml: .*{complaint}"):
        load(content)
