"""The catalogue of the services' sentences: complete, in use, and right when they are composed."""

import ast
import re
import time
from collections import defaultdict
from datetime import date, datetime
from functools import cache
from itertools import product
from typing import Annotated, Literal

import pytest
from babel.messages.pofile import read_po
from pydantic import AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from gardu import InputError
from gardu.models import MemoryUse
from gardu.planner import ownership, plans, wording
from gardu.planner.request import PlanRequest
from gardu.spec.fields import explain
from gardu.spec.loading import load_spec
from gardu.spec.yaml_tree import read_tree
from gardu_agent.hardware.xid import HARDWARE_XIDS
from gardu_server.identity.permissions import Permission
from gardu_server.web import sentences
from gardu_server.web.sentences import in_indonesian
from tests.support.processes import ROOT

SERVER, SDK, AGENT = "backend/gardu_server/", "sdk/gardu/", "worker/gardu_agent/"
VALIDATORS = (
    *("fields", "money", "units", "spec", "spec_file", "yaml_tree", "endpoint_spec", "pool_spec"),
    *(
        "requirements",
        "archive",
        "code_rules",
        "git_repository",
        "recipes/",
        "planner/",
        "sweep_spec",
    ),
)
CHECKED = (SERVER, AGENT, *(SDK + name for name in VALIDATORS))
# These speak only to the operator who starts a process.
UNCHECKED = tuple(
    SERVER + name for name in ("cli", "core/settings", "custody", "schema", "scheduling/simul")
)

# Each callable that takes a message, with the argument's position and name. Every subclass of
# Refusal is added to them.
SINKS = {
    "Invalid": (1, "message"),
    "OpenAiError": (2, "message"),
    "Broken": (0, "message"),
    "_problem": (2, "detail"),
    "Reason": (None, "message"),
    "Advice": (None, "message"),
    "move": (4, "message"),
    "record_event": (3, "message"),
    "give_up": (3, "message"),
    "note_failure": (3, "message"),
    "Outcome": (1, "message"),
    "Failure": (None, "message"),
    "StagingError": (1, "message"),
    "Fault": (0, "what"),
    "field_error": (1, "message"),
    "BadField": (1, "problem"),
}
INPUT_SINKS = {"ValueError": (0, None), "InputError": (0, None)}
NO_INPUT = (AGENT, SERVER + "people/sso")  # Here, those two reach only a terminal or a log.
# In these, any string that reads as a sentence is a message, whatever it is passed to.
PROSE = (
    *(SERVER + name for name in ("gateway/", "serving/", "jobs/", "invoicing/profiles")),
    *(SERVER + name for name in ("notifications/posting", "scheduling/policy/snapshot")),
    SDK + "planner/",
)
# Calls and parameters that carry words, and so are followed to where the words are written.
WORDED_CALLS = {
    "shortage",
    "remedy",
    "way_out",
    "set_up",
    "_describe",
    "reminder",
    "excess",
    "refusal",
    "repeated",
}
WORDED_PARAMETERS = {"message", "problem", "noun", "why", "detail", "expected"}

SENTENCE = "Cancelled on request."  # Stands for a message that was made elsewhere.
ANYTHING = "7"  # Stands for any other value.
# What an expression may be, where the source does not show it. The first pattern to match counts.
SAMPLES = {
    r"format_idr\(.*": ["Rp1.500"],
    r"format_seconds\(.*": ["1h30m"],
    r"format_bytes\(.*": ["1.5 GiB", "12 bytes"],
    r"repr\(.*": ["'7'"],
    r"(quantities\.)?in_words\(.*": ["1,000", "1.5 million", "1.5 billion", "1.5 trillion"],
    r"action\.value": [action.value for action in Permission],
    r"spending\.describe\(.*": [
        *("the organisation", "the project p", "the member m", "the project p and the member m")
    ],
    r"refund\.state": ["paid", "approved", "declined"],
    r"shape|Shape\(.*": ["2 × 8 h100"],
    r"LEVEL_NAMES\[.*": ["NVLink domain", "InfiniBand leaf", "fabric"],
    r"orders\.JOBS_OWN_DOING\[.*": ["memory", "disk"],
    r"_MESSAGES\[code\]\.format\(.*": [SENTENCE],
    r"result\.tail|'\\n'\.join\(\(f'  .*": ["\n  a line of a log"],
    r"' and the '\.join\(.*": ["deadline", "budget", "deadline and the budget"],
    r"\{'kv_cache'.*": ["the KV cache", "optimizer state", "recurrent state"],
    r"leaner\.get\(.*": ["method: lora or qlora, or ", "method: qlora, or "],
    r"error\.detail\[1:\]": ["here is no volume 'v'. Did you mean 'w'?"],
    r".*\.(reason_)?message": [SENTENCE],
}
# The same, for a placeholder that means something else in other files.
SAMPLES_IN = {
    ("api/problems", "error.detail"): ["Not Found", "Method Not Allowed"],
    ("gateway/gate", "unit"): ["requests", "tokens"],
    ("jobs/admission", "error.message"): ["h100 is only in jkt, sby"],
    ("notifications/posting", "error"): ["is required"],
    ("serving/tending", "error.detail"): ["gpu_type: is required"],
    ("money", "shown"): ["'7'"],
    ("monitor", "what"): [f"{what} (Xid {xid})" for xid, what in HARDWARE_XIDS.items()],
    ("requirements", "error"): ["is empty; name a package"],
}
FORMAT_FIELDS = {"shape": "2 × 8 h100", "level": "fabric", "share": "12%", "where": "GPU 0 of n1"}
ENGLISH = re.compile(r"\b(the|is|are|and|or|of|to|has|have|must|with|not|for|it|was|an?)\b(?!['-])")


def name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def argument(call, position, name):
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((given.value for given in call.keywords if name and given.arg == name), None)


class Source:
    """Works out the texts that an expression may have, with samples for what varies."""

    def __init__(self):
        self.calls, self.functions, self.strings = defaultdict(list), defaultdict(list), []
        self.classes, self.bindings, self.known = [], defaultdict(list), {}
        paths = (ROOT / top for top in (SERVER, SDK, "worker"))
        for path in (path for top in paths for path in sorted(top.rglob("*.py"))):
            file = path.relative_to(ROOT).as_posix()
            if not file.startswith((SDK + "cli", SDK + "train")):
                self._read(ast.parse(path.read_bytes()), file)

    def _read(self, tree, file):
        tree.parent, tree.scope, waiting = None, None, [tree]
        while waiting:
            node = waiting.pop()
            node.file, kind = file, type(node)
            if kind is ast.Call:
                self.calls[name_of(node)].append(node)
            elif kind is ast.FunctionDef:
                self.functions[node.name].append(node)
            elif kind is ast.ClassDef:
                self.classes.append(node)
            elif kind is ast.Name and type(node.ctx) is ast.Store:
                self.bindings[node.scope, node.id].append(node)
            is_text = kind is ast.JoinedStr or (kind is ast.Constant and type(node.value) is str)
            if is_text and not isinstance(node.parent, ast.Expr | ast.JoinedStr):
                self.strings.append(node)
            is_scope = kind in (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
            for child in ast.iter_child_nodes(node):
                child.parent, child.scope = node, node if is_scope else node.scope
                waiting.append(child)

    def texts(self, node):
        if node not in self.known:
            self.known[node] = []  # So that a function that calls itself comes to an end.
            self.known[node] = list(dict.fromkeys(self._texts(node)))
        return self.known[node]

    def _texts(self, node):
        match node:
            case ast.Constant(str() as text):
                return [text]
            case ast.Constant(None):
                return []
            case ast.JoinedStr(parts):
                return map("".join, product(*(self.texts(part) or [ANYTHING] for part in parts)))
            case ast.FormattedValue(value, conversion):
                return self.texts(value) if conversion < 0 else [repr(ANYTHING)]
            case ast.IfExp(_, one, other):
                return self.texts(one) + self.texts(other)
            case ast.BoolOp(ast.Or(), values):
                return [text for value in values for text in self.texts(value) if text]
            case ast.BinOp(left, ast.Add(), right):
                texts = product(self.texts(left), self.texts(right))
                return [a + b for a, b in texts if (a, b) != (ANYTHING, ANYTHING)] or [ANYTHING]
            case ast.BinOp(ast.Constant(str()) | ast.JoinedStr() as text, ast.Mult()):
                return ["", *self.texts(text)]
            case ast.Call(ast.Attribute(value, "strip"), []):
                return [text.strip() for text in self.texts(value)]
            case ast.Call(ast.Attribute(ast.Name() as value, "replace")):
                return self.texts(value)
        if found := self._samples(node):
            return found
        match node:
            case ast.Name():
                return self._of_name(node.id, node)
            case ast.Subscript(ast.Name(name)) if table := self._table(name, node):
                return [text for value in table.values for text in self.texts(value)]
            case ast.Call() if name_of(node) in WORDED_CALLS:
                return self._returned(node)
        return [ANYTHING]

    def _samples(self, node):
        code = ast.unparse(node)
        for (file, expression), samples in SAMPLES_IN.items():
            is_placeholder = isinstance(node.parent, ast.FormattedValue)
            if is_placeholder and expression == code and node.file.endswith(f"{file}.py"):
                return samples
        return next((texts for form, texts in SAMPLES.items() if re.fullmatch(form, code)), None)

    def _table(self, name, node):
        *_, module = self._ancestors(node)
        values = (getattr(bound.parent, "value", None) for bound in self.bindings[module, name])
        return next((value for value in values if isinstance(value, ast.Dict)), None)

    def _returned(self, call):
        module = getattr(getattr(call.func, "value", None), "id", None)
        file = f"/{module}.py" if module else call.file
        return [
            text
            for function in self.functions[name_of(call)]
            if function.file.endswith(file)
            for node in ast.walk(function)
            if isinstance(node, ast.Return) and node.value
            for text in self.texts(node.value)
        ] or [ANYTHING]

    def _ancestors(self, node):
        while node := node.parent:
            yield node

    def _of_name(self, name, use):
        """From the bindings that reach this use, the latest first."""
        found, around = [], [use, *self._ancestors(use)]
        for scope in (node for node in around if node is use.scope or node.parent is None):
            for bound in sorted(self.bindings[scope, name], key=lambda node: -node.lineno):
                statement = next(n for n in self._ancestors(bound) if isinstance(n, ast.stmt))
                loop = next((n for n in self._ancestors(bound) if hasattr(n, "generators")), None)
                if loop in around and type(bound.parent) is not ast.NamedExpr:
                    return self._bound(bound)
                is_plain = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
                if scope.parent and (
                    bound.lineno > use.lineno or (is_plain and statement in around)
                ):
                    continue
                fields = (value for _, value in ast.iter_fields(statement.parent))
                block = next(f for f in fields if isinstance(f, list) and statement in f)
                if any(node in block for node in around):
                    return found + self._bound(bound)
                if not isinstance(block[-1], ast.Return | ast.Raise):
                    found += self._bound(bound)
            if scope.parent and name in [given.arg for given in scope.args.args]:
                return found + self._passed(scope, name)
        return found or [SENTENCE if name == "message" else ANYTHING]

    def _bound(self, target):
        match target.parent:
            case ast.AugAssign(_, ast.Add(), value):
                before = self._of_name(target.id, target)
                return [a + b for a in before for b in self.texts(value) if a != ANYTHING] or before
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
                return self.texts(value) if value else []
            case ast.Tuple(names, parent=ast.Assign(value=ast.Tuple(values))):
                return self.texts(values[names.index(target)])
            case ast.Tuple(names, parent=ast.For(iter=ast.Tuple(rows))):
                cells = (row.elts[names.index(target)] for row in rows if hasattr(row, "elts"))
                return [text for cell in cells for text in self.texts(cell)] or [ANYTHING]
            case ast.Tuple([_, last], parent=ast.comprehension(iter=ast.Call(ast.Attribute(of)))):
                if last is target and (table := self._table(getattr(of, "id", ""), of)):
                    return [text for value in table.values for text in self.texts(value)]
        return [SENTENCE if target.id == "message" else ANYTHING]

    def _passed(self, function, name):
        if name not in WORDED_PARAMETERS:
            return [SENTENCE if name == "message" else ANYTHING]
        names = [given.arg for given in function.args.args if given.arg not in ("self", "cls")]
        called = function.parent.name if function.name == "__init__" else function.name
        calls = [c for c in self.calls[called] if called[0] != "_" or c.file == function.file]
        given = filter(None, (argument(call, names.index(name), name) for call in calls))
        found = [text for value in given for text in self.texts(value)]
        return [text for text in found if text != ANYTHING] or [ANYTHING]

    def messages(self):
        """Each message that the services can give, with where it is written."""
        sinks, refusals, nodes = SINKS | INPUT_SINKS, {"Refusal", "ValueError"}, []
        for found in self.classes * 3:  # Once for each generation.
            if refusals & {getattr(base, "id", None) for base in found.bases}:
                refusals.add(found.name)
        own = [f for f in self.functions["__init__"] if f.parent.name in refusals - set(sinks)]
        for call in self.calls["__init__"]:
            nodes += (
                call.args[:1] if call.scope in own and call.scope.parent.name != "Refusal" else []
            )
        sinks = dict.fromkeys(refusals - {f.parent.name for f in own}, (0, "detail")) | sinks
        for name, where in sinks.items():
            calls = self.calls[name]
            calls = [c for c in calls if name not in INPUT_SINKS or not c.file.startswith(NO_INPUT)]
            nodes += filter(None, (argument(call, *where) for call in calls))
        for call in (call for calls in self.calls.values() for call in calls):
            if re.match(r"(movements|ledger)\.", ast.unparse(call.func) if call.keywords else ""):
                nodes += filter(None, [argument(call, None, "note")])
        nodes += [node for node in self.strings if self._is_prose(node)]
        for node in nodes:
            if node.file.startswith(CHECKED) and not node.file.startswith(UNCHECKED):
                yield from ((text, node) for text in self.finished(node))

    def _is_prose(self, node):
        if not node.file.startswith((*PROSE, SERVER + "telemetry/advice")):
            return False
        if getattr(node.parent, "arg", None) in ("description", "summary"):
            return False
        return any(re.fullmatch(r" ?[A-Z'].* .*[.?]", text) for text in self.texts(node))

    def finished(self, node):
        for text in self.texts(node):
            text = re.sub(r"\{(\w+)\}", lambda field: FORMAT_FIELDS.get(field[1], ANYTHING), text)
            if re.search(r"[A-Za-z]{2}", text):
                yield text.strip()


@cache
def source():
    return Source()


@cache
def written_messages():
    return {text: f"{node.file}:{node.lineno}" for text, node in source().messages()}


def pydantic_messages():
    class Strict(BaseModel, extra="forbid"):
        key: int

    def limited(kind, **limits):
        return Annotated[kind, Field(**limits)]

    wrong = [
        *[(kind, None) for kind in (str, int, float, bool, list, tuple, dict, date, datetime)],
        *[(kind, "x") for kind in (int, float, bool, date, datetime, Literal["b"])],
        *[(date, text) for text in ("31/01/2027", "2027/01/31", "2027-13-01", "2027-02-30")],
        *[(limited(int, **{key: 5}), 5) for key in ("gt", "lt")],
        *[(limited(int, **{key: 5}), 7) for key in ("le", "multiple_of")],
        *[(limited(kind, min_length=n), kind()) for kind in (str, list) for n in (1, 2)],
        *[(limited(kind, max_length=2), kind("abc")) for kind in (str, list)],
        *[(Literal["b", "c", "d"], "x"), (Literal[0, 1], 2), (int, 1.5), (str, b"\xff")],
        *[(limited(int, ge=5), 1), (limited(str, pattern="^b"), "x"), (Strict, {"other": 1})],
        *[(limited(float, allow_inf_nan=False), "inf"), (AwareDatetime, "2027-01-01T00:00")],
    ]
    for kind, value in wrong:
        with pytest.raises(ValidationError) as caught:
            TypeAdapter(kind).validate_python(value)
        yield from (explain(error)[1] for error in caught.value.errors())
    yield "JSON decode error"  # FastAPI's own.


def yaml_messages():
    """The parser's own words for the usual slips."""
    for text in (
        *('a: "x', "a: [1, 2\nb: 1", "a: {b: 1\nc: 2", "a:\n  b: 1\n c: 2", "a: 1\nb\nc: 2"),
        *("a: @x", "a:\n  - x\n  b: 1", 'a: "\\q"', "a: - b"),
    ):
        with pytest.raises(InputError) as caught:
            read_tree(text)
        yield str(caught.value)


def plan(model="llama-3.1-8b", **asked):
    return plans.plan(PlanRequest(model=model, **asked))


@cache
def planner_messages():
    shape = {"layers": 4, "hidden": 256, "heads": 4, "ffn": 1024, "vocab": 1000}
    answers = [
        plan(shape, gpus=1, tokens=5000, budget_idr=1),
        plan("1B", gpus=8, tokens=2e9, deadline="1m"),
        plan(gpus=1, task="finetune", method="qlora", tokens=2e9, deadline="9d", budget_idr=10**9),
        plan(gpus=1, task="finetune", method="full", precision="fp8"),
        plan(gpus=1, task="serve"),
        plan(gpus=1, task="serve", concurrency=1000),
    ]
    found = [text for a in answers for text in (a.understood, a.reason, *a.notes) if text]
    compared = ownership.compare(ownership.BuyOrRentRequest())
    found += [assumption.meaning for assumption in compared.assumptions]
    shortage = "In this layout each of 1 × h100 would need 9 GiB, 8 of them for {}, and has 7."
    parts = MemoryUse.model_fields.keys() - {"kv_cache", "optimizer", "recurrent_state"}
    return found + [shortage.format(part) for part in parts]


def is_translated(text):
    found = in_indonesian(text)
    # A wide placeholder may have let English through. A log's lines are indented.
    return found is not None and not ENGLISH.search(re.sub(r"\n  .*|CUDA out of memory", "", found))


def test_every_message_in_the_source_is_translated():
    written = written_messages()
    assert len(written) > 600, "the messages are no longer being found"
    by_place = {where: text for text, where in written.items() if not is_translated(text)}
    missing = [f"{where}: {text!r}" for where, text in by_place.items()]
    assert not missing, "\n".join([f"Add to sentences.id.po ({ANYTHING} is any value):", *missing])


def test_the_libraries_and_the_planners_messages_are_translated():
    texts = [*pydantic_messages(), *yaml_messages(), *planner_messages()]
    missing = [text for text in texts if not is_translated(text)]
    assert not missing, "\n".join(missing)


def test_both_sides_have_the_same_placeholders():
    entries = list(sentences._entries())
    kinds = {*sentences._FORMS, "foreign", *(entry.context for entry in entries)}
    for entry in entries:
        names = [slot.name for slot in entry.slots]
        assert len(names) == len(set(names)), entry.english
        assert set(re.findall(r"\{(.*?)\}", entry.indonesian)) == set(names), entry.english
        assert entry.indonesian.format_map(dict.fromkeys(names, "x"))
        assert {slot.kind for slot in entry.slots} <= kinds, entry.english
        assert all(slot.then for slot in entry.slots[:-1]), entry.english


def test_no_entry_is_empty_fuzzy_or_given_twice():
    with sentences._CATALOGUE.open("rb") as file:
        assert [m.id for m in read_po(file) if m.id and (m.fuzzy or not m.string)] == []
    written = sentences._CATALOGUE.read_text(encoding="utf-8").count("\nmsgid ")
    assert written - 1 == len(list(sentences._entries()))


def test_no_entry_is_stale():
    unused = {(entry.context, entry.english) for entry in sentences._entries()}

    class Noting(sentences._Reading):
        def _filled(self, entry, values):
            unused.discard((entry.context, entry.english))
            return super()._filled(entry, values)

    texts = {*written_messages(), *pydantic_messages(), *yaml_messages(), *planner_messages()}
    texts |= {text for node in source().strings for text in source().finished(node)}
    for text in texts | {english for english, _ in COMPOSED}:
        Noting().lines(text)
    assert not unused, "\n".join(["Remove from sentences.id.po:", *map(str, sorted(unused))])


COMPOSED = [
    (
        "The role 'viewer' may not run or cancel jobs. Ask an owner.",
        "Peran 'viewer' tidak diizinkan menjalankan atau membatalkan job. "
        "Hubungi pemilik organisasi.",
    ),
    (
        "nodes: must be greater than or equal to 1\ngpu type: unknown key; did you mean "
        "'gpu_type'?\ntier: must be 'on_demand' or 'spot'",
        "nodes: minimal 1\ngpu type: kunci tidak dikenal; apakah maksud Anda 'gpu_type'?\n"
        "tier: harus 'on_demand' atau 'spot'",
    ),
    (
        "max_cost_idr: '1,500' is ambiguous: a comma marks decimals; did you mean 1.500?",
        "max_cost_idr: '1,500' ambigu: koma menandai desimal; apakah maksud Anda 1.500?",
    ),
    (
        "The job must hold Rp1.250.000 to start, and the budget for the project riset and the "
        "member mem_1 has Rp5.000 left this month. Have it raised, or set a lower max_runtime or "
        "max_cost_idr.",
        "Job perlu menahan dana Rp1.250.000 untuk mulai, sedangkan anggaran proyek riset dan "
        "anggota mem_1 bulan ini tersisa Rp5.000. Minta anggaran dinaikkan, atau turunkan "
        "max_runtime atau max_cost_idr.",
    ),
    (
        "Attempt 2 placed on n1, n2, inside res_1. "
        "It waits for the nodes to come up, which is free.",
        "Percobaan 2 ditempatkan di n1, n2, dalam reservasi res_1. "
        "Job menunggu node menyala, tanpa biaya.",
    ),
    (
        "Trying again. On n1 (node 0), rank 3 failed with OSError: [Errno 28] No space left. "
        "Sorry. The disk is full. Write less, or delete as you go.\n"
        "Its last lines:\n  x: is required\n",
        "Mencoba lagi. Di n1 (node 0), rank 3 gagal dengan OSError: [Errno 28] No space left. "
        "Sorry. Disk penuh. Kurangi data yang ditulis, atau hapus yang tidak lagi diperlukan.\n"
        "Baris terakhirnya:\n  x: is required\n",
    ),
    (
        "The job reached its max_runtime. Before that: On n1 (node 1), the hardware failed: GPU 3 "
        "had a failed NVLink connection (Xid 74).",
        "Job mencapai batas max_runtime. Sebelumnya: Di n1 (node 1), perangkat keras bermasalah: "
        "GPU 3 mengalami kegagalan koneksi NVLink (Xid 74).",
    ),
    (
        "The job waited 1d12h and did not start. Waiting for 2 × 8 h100 to be free.",
        "Job sudah menunggu 1 hari 12 jam dan tidak kunjung mulai. Menunggu 2 × 8 h100 tersedia.",
    ),
    (
        "The update failed, and was undone. Its replicas failed 3 times in a row. On n1 (node 0), "
        "the command exited with code 1.\nIts last lines:\n  Killed\nSee 'gardu logs job_1'.",
        "Pembaruan gagal dan telah dibatalkan. Replikanya gagal 3 kali berturut-turut. Di n1 "
        "(node 0), perintah berakhir dengan kode keluar 1.\nBaris terakhirnya:\n  Killed\n"
        "Lihat 'gardu logs job_1'.",
    ),
    (
        "Heat slowed the GPUs by 12%. Tell the operator: GPU 0 of n1. That wasted about Rp12.500.",
        "Panas memperlambat GPU sebesar 12%. Beri tahu operator: GPU 0 pada n1. "
        "Biaya yang terbuang sekitar Rp12.500.",
    ),
    (
        "recipe: needs about 1,204 GiB on each h100, which has 80. The nearest that fits is nodes: "
        "2, gpus_per_node: 8, layout: {dp: 16, zero_stage: 3}. To run it anyway, set force: true.",
        "recipe: memerlukan sekitar 1.204 GiB di setiap h100, yang hanya memiliki 80 GiB. "
        "Pengaturan terdekat yang muat adalah nodes: 2, gpus_per_node: 8, layout: {dp: 16, "
        "zero_stage: 3}. Untuk tetap menjalankannya, atur force: true.",
    ),
    ("The checkpoints pass the limit of 1.5 GiB.", "Checkpoint melebihi batas 1,5 GiB."),
    ("res_1: 2 × 8 h100", "res_1: 2 × 8 h100"),
    ("node_lost: 95 s of work was lost", "node_lost: hasil kerja 95 detik hilang"),
]


@pytest.mark.parametrize(("english", "indonesian"), COMPOSED, ids=range(len(COMPOSED)))
def test_composed_messages(english, indonesian):
    assert in_indonesian(english) == indonesian


def test_what_the_planner_understood():
    answer = plan(task="finetune", method="lora", tokens=2.5e9, deadline="36h", budget_idr="50jt")
    assert in_indonesian(answer.understood) == (
        "Fine-tuning adapter LoRA untuk llama-3.1-8b (8,03 miliar parameter) pada 2,5 miliar token "
        "(2.500.000.000), dengan panjang sekuens 2.048, dalam BF16 menggunakan torch, dalam waktu "
        "1 hari 12 jam, dengan biaya maksimal Rp50.000.000 termasuk PPN."
    )
    answer = plan("70B", task="serve", seq_len=8192, concurrency=1200)
    assert in_indonesian(answer.understood) == (
        "Menyajikan model bergaya Llama (70 miliar parameter) dalam BF16, dengan konteks 8.192 "
        "token, untuk 1.200 permintaan sekaligus."
    )
    assert in_indonesian(answer.notes[0]) == (
        "Karena hanya ukuran yang diberikan, model dianggap memiliki 90 blok selebar 8.192, dan "
        "kosakata 128.256 token."
    )


def test_why_the_planner_found_nothing():
    """The figures come from the answer, so that refitting the planner leaves this test alone."""

    def figure(value):
        return f"{value:_.1f}".replace(".", ",").replace("_", ".")

    answer = plan(gpu_type="h100", gpus=8, tokens=2e12, deadline="1h")
    hours = figure(min(option.hours for option in answer.options))
    assert in_indonesian(answer.reason) == (
        f"Tidak ada pilihan yang memenuhi tenggat. Yang tercepat, 8 × h100, memerlukan {hours} jam."
    )
    answer = plan("llama-3.1-405b", task="serve", gpu_type="h100", gpus=1)
    [nearest], smallest = answer.options, answer.smallest
    assert in_indonesian(answer.reason) == (
        "Model tidak muat. Dengan tata letak paling hemat pun, setiap GPU dari 1 × h100 memerlukan "
        f"{figure(nearest.memory_gib_per_gpu)} GiB, {figure(nearest.memory.weights)} GiB di "
        f"antaranya untuk bobot, padahal hanya tersedia {figure(nearest.usable_gib_per_gpu)} GiB. "
        f"Konfigurasi terkecil yang dapat menampungnya adalah {smallest.gpus} × h100, dengan "
        f"{wording.layout(smallest.layout)}. Kebutuhannya berkurang dengan bit yang lebih sedikit "
        "(precision), seq_len yang lebih pendek, atau concurrency yang lebih rendah."
    )


def test_a_spec_files_problems(tmp_path):
    (path := tmp_path / "my job.yaml").write_text("command: x\nnodes: two\nmax_runtime: soon\n")
    with pytest.raises(InputError) as caught:
        load_spec(path)
    assert in_indonesian(str(caught.value)).splitlines() == [
        f"{path}: baris 2: nodes: harus berupa bilangan bulat, bukan 'two'",
        f"{path}: baris 3: max_runtime: 'soon' bukan durasi yang valid; tulis dalam detik, atau "
        "seperti 90s, 15m, 2h, atau 3d",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1,234.5",
        "{path} {0} %s \\1",
        "a: is required",
        "it's. Trying again. x",
        "x' in the volume y",
        "two\nlines",
        "laporan 数据/é. " * 300,
        "x. " + "a: " * 100,
    ],
    ids=range(8),
)
def test_a_users_text_comes_through_unchanged(text):
    found = in_indonesian(f"There is no file '{text}' in the volume data.")
    assert found == f"Berkas '{text}' tidak ada di volume data."
    found = in_indonesian(f"max_runtime: {text!r} has a fraction of a second; write whole seconds")
    assert found == f"max_runtime: {text!r} mengandung pecahan detik; tulis dalam detik bulat"
    found = in_indonesian(f"On n1 (node 0), rank 2 failed with KeyError: {text!r}.")
    assert found == f"Di n1 (node 0), rank 2 gagal dengan KeyError: {text!r}."


@pytest.mark.parametrize(
    "text", ["", "\n", "job", "Bonus for March", "Trying again. Something new.", "nodes: is odd"]
)
def test_what_is_unknown_gives_none(text):
    assert in_indonesian(text) is None


@pytest.mark.parametrize(
    "piece",
    [
        *("Trying again. ", "a: ", "line 1: ", "On n (node 0), ", "' ", ". ", "1,", "1h", "x\n"),
        *("the command failed with x. ", "Pretrain a (1 parameters) on 1 tokens, in sequences of "),
    ],
)
def test_a_long_odd_text_is_quick(piece):
    in_indonesian("")
    began = time.process_time()
    in_indonesian(piece * (10_000 // len(piece)) + "?.")
    assert time.process_time() - began < 0.25
