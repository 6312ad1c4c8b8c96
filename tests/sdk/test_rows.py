import json
import tracemalloc

import pytest

from gardu.errors import InputError
from gardu.train._recipes.rows import read_rows

ROWS = [
    {"prompt": "Café, “naïve”; €5?", "completion": 'Say "ya"\nthen go'},
    {"prompt": "007", "completion": "N/A"},
]
TABLE = 'prompt,completion\n"Café, “naïve”; €5?","Say ""ya""\nthen go"\n007,N/A\n'
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(folder / name))


def separated_by(separator):
    return TABLE.replace(",", separator).replace(f"Café{separator}", "Café,")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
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


def test_joined_files_may_differ_in_encoding(tmp_path):
    content = LINES.encode("cp1252") + LINES.encode("utf-8-sig")
    assert [row.fields for row in read(tmp_path, "a.jsonl", content)] == ROWS * 2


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
        ("a.parquet", "PAR1", "a.parquet: must be a .jsonl, .csv"),
    ],
    ids=range(11),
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
