import json
import tracemalloc
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gardu.errors import InputError
from gardu.messages import Message
from gardu.protocol.agent import BAD_INPUT_EXIT_CODE, OPTIONS_VARIABLE, REFUSAL_FILE
from gardu.train._recipes.__main__ import main
from gardu.train._recipes.rows import read_rows

ROWS = [
    {"prompt": "Café, “naïve”; €5?", "completion": 'Say "ya"\nthen go'},
    {"prompt": "007", "completion": "N/A"},
]
TABLE = 'prompt,completion\n"Café, “naïve”; €5?","Say ""ya""\nthen go"\n007,N/A\n'
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(folder / name))


def separated_by(separator):
    return TABLE.replace(",", separator).replace(f"Café{separator}", "Café,")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        pytest.param("a.jsonl", LINES, id="jsonl"),
        pytest.param("a.JSONL", "\n \n" + LINES.replace("}\n", "} \n\n"), id="blank-lines"),
        pytest.param("a.json", json.dumps(ROWS, indent=2), id="array"),
        pytest.param("a.csv", TABLE, id="csv"),
        pytest.param("a.csv", TABLE.rstrip(), id="no-last-line-end"),
        pytest.param("a.csv", separated_by(";"), id="semicolons"),
        pytest.param("a.tsv", separated_by("\t"), id="tabs"),
        pytest.param("a.csv", "sep=;\n" + separated_by(";"), id="sep-line"),
        pytest.param("a.csv", "Our data,\n\n" + TABLE + ",\n\n", id="title-and-empty-rows"),
        pytest.param("a.csv", TABLE.replace("prompt,c", " Prompt , C"), id="untidy-header"),
        pytest.param("a.csv", TABLE.replace("007", "prompt,completion\n007"), id="joined"),
    ],
)
def test_a_file_gives_the_clean_files_rows(tmp_path, name, text, encoding, line_end):
    content = text.replace("\n", line_end).encode(encoding)
    assert [row.fields for row in read(tmp_path, name, content)] == ROWS


def test_joined_files_may_each_have_a_byte_order_mark(tmp_path):
    content = LINES.encode("utf-8-sig") * 2
    assert [row.fields for row in read(tmp_path, "a.jsonl", content)] == ROWS * 2


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("good_lines", [0, 2, 5000])
def test_a_stray_byte_is_named_by_its_line(tmp_path, good_lines, line_end):
    content = LINES.encode() * (good_lines // 2) + b'{"text": "it\x92s"}\n' + LINES.encode()
    with pytest.raises(InputError, match=f"line {good_lines + 1}: the byte 0x92 is not UTF-8"):
        read(tmp_path, "a.jsonl", content.replace(b"\n", line_end))


def test_windows_1252_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match=r"a\.csv, line 2: .* save the file as UTF-8"):
        read(tmp_path, "a.csv", TABLE.encode("cp1252"))


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def test_parquet_gives_the_values_that_jsonl_gives(tmp_path):
    tool = {"name": "cuaca", "parameters": {"properties": {"kota": {"type": "string"}}}}
    rows = [
        {"messages": [{"role": "user", "content": "Café?"}, call("cuaca", kota="Solo")]},
        {"messages": [call("kurs", jumlah=5), {"role": "tool", "name": "kurs", "content": ""}]},
    ]
    rows[0]["tools"] = [tool, {"name": "kurs", "parameters": {"properties": {"n": {"max": 0}}}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=1)
    as_jsonl = read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert list(read_rows(tmp_path / "a.parquet")) == as_jsonl


def test_parquets_own_types_become_jsons(tmp_path):
    columns = {
        "day": [date(2027, 1, 31)],
        "price": [Decimal("1.50")],
        "text": ["café".encode()],
        "kind": pa.array(["a"]).dictionary_encode(),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64())),
        "tools": pa.array(['[{"default": null}]'], pa.json_()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    [row] = read_rows(tmp_path / "a.parquet")
    assert row.fields == {
        "day": "2027-01-31",
        "price": 1.5,
        "text": "café",
        "kind": "a",
        "counts": {"a": 1},
        "tools": [{"default": None}],
    }
    pq.write_table(pa.table({"image": [None, b"\x89PNG"]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 2: 'image' is not text"):
        list(read_rows(tmp_path / "a.parquet"))


def test_a_parquet_row_group_is_not_held_in_memory(tmp_path):
    texts = [f"{number:01000}" for number in range(30_000)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", compression="none")
    before_bytes = pa.total_allocated_bytes()
    held_bytes = [pa.total_allocated_bytes() for _ in read_rows(tmp_path / "a.parquet")]
    assert len(held_bytes) == len(texts)
    assert max(held_bytes) - before_bytes < 10_000_000


def test_a_row_knows_the_line_that_it_starts_on(tmp_path):
    assert [row.line for row in read(tmp_path, "a.csv", f"sep=,\n\n{TABLE}\nb,c")] == [4, 6, 8]
    assert read(tmp_path, "a.txt", "a, b\n\n c \n") == [(1, {"text": "a, b"}), (3, {"text": " c"})]


def test_one_column_keeps_its_commas_and_a_very_long_cell(tmp_path):
    texts = ["one, two; three", "x" * 500_000]
    rows = read(tmp_path, "a.csv", "\n".join(["Text", *texts]))
    assert [row.fields["text"] for row in rows] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "cut', "a.jsonl, line 4: is not JSON"),
        ("a.jsonl", LINES + '"text"', "a.jsonl, line 3: must be one object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: holds half of a Unicode character"),
        ("a.jsonl", "[" * 100_000, "line 1: "),
        (
            "a.json",
            json.dumps(ROWS, indent=2)[:-9],
            r"a.json, line 6 \(item 2\): the array is broken",
        ),
        ("a.json", json.dumps([*ROWS, 3]), r"line 1 \(item 3\): must be one object"),
        ("a.csv", TABLE + "one, two,three\n", "a.csv, line 5: has 3 cells where the header has 2"),
        ("a.csv", TABLE + '"open,b\nc,d\n', "a.csv, line 5: a quoted cell is not closed"),
        ("a.csv", "text,Text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.csv", b"PK\x03\x04\x14\x00\x06\x00", "line 1: is not text"),
        ("a.parquet", "PAR1", "a.parquet: cannot be read as Parquet"),
        ("a.xlsx", "PK", "a.xlsx: must be a .jsonl, .csv"),
        ("a.txt", LFS_POINTER, "a.txt: is a Git LFS pointer"),
    ],
    ids=range(13),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_file_is_named_with_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GARDU_VOLUME_CORPUS", str(tmp_path))
    (tmp_path / "id").mkdir()
    with pytest.raises(InputError, match=r"^id/part-0\.jsonl, line 1"):
        read(tmp_path, "id/part-0.jsonl", "{")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    (tmp_path / name).write_text("text\n" + f"{'x' * 999}\n" * 10_000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(tmp_path / name))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count >= 10_000
    assert peak_bytes < 1_000_000


def test_a_preparation_leaves_its_refusal_for_the_agent(tmp_path, monkeypatch, capsys):
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n[1]\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(OPTIONS_VARIABLE, json.dumps({"name": "pretrain", "data": "rows.jsonl"}))
    with pytest.raises(SystemExit) as ending:
        main("prepare")
    refusal = Message.from_json(json.loads((tmp_path / REFUSAL_FILE).read_text()))
    assert (ending.value.code, capsys.readouterr().err) == (
        BAD_INPUT_EXIT_CODE,
        f"error: {refusal}\n",
    )
    assert refusal.render("id").startswith("rows.jsonl, baris 2: harus berupa satu objek")

    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    with pytest.raises(SystemExit) as ending:
        main("prepare")
    assert ending.value.code == BAD_INPUT_EXIT_CODE
