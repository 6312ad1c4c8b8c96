import json

import pytest

from gardu import InputError
from gardu_server.jobs.scheduling.policy.plan import plan
from gardu_server.jobs.scheduling.simulator.replay import (
    Cluster,
    TraceJob,
    first_come_first_served,
    max_runtime_s,
    replay,
)
from gardu_server.jobs.scheduling.simulator.report import figures
from gardu_server.jobs.scheduling.simulator.trace import read_trace
from tests.support.processes import gardu

HEADER = "job_id,tenant,submit_s,gpus,duration_s\n"
CLEAN = HEADER + "a,x,0,8,3000\nb,y,10,9,1234567\nc,x,20,1,12.5\n"
JOBS = [
    TraceJob("a", "x", 0, 8, 3000),
    TraceJob("b", "y", 10, 9, 1234567),
    TraceJob("c", "x", 20, 1, 12.5),
]
SEMICOLONS = CLEAN.replace(",", ";").replace("12.5", "12,5")
SAVED = {
    "clean": CLEAN.encode(),
    "excel-indonesia": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "sep-line": f"sep=;\n{SEMICOLONS}".encode(),
    "unicode-text": CLEAN.replace(",", "\t").encode("utf-16"),
    "header-case": CLEAN.replace(HEADER, "Job ID, TENANT ,Submit (s),GPUs,Duration_S\n").encode(),
    "blank-rows": f"Our trace,,,,\n\n{CLEAN}".replace("\nb", "\n,,,,\n \nb").encode(),
    "thousands": SEMICOLONS.replace("1234567", "1.234.567").replace("3000", "3.000").encode(),
    "quoted-thousands": CLEAN.replace("1234567", '"1,234,567.00"').replace(",8,", ",8.0,").encode(),
    "small-thousands": CLEAN.replace("3000", '"3,000"').replace("b,y,10", "b,y,10.0").encode(),
    "more-columns": "".join(f"n,{line},\n" for line in CLEAN.splitlines()).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_as_a_spreadsheet_saves_it(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(SAVED[form])
    assert read_trace(tmp_path / "t.csv") == JOBS


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no header"),
        (HEADER, "has no jobs"),
        (HEADER.replace("gpus", "gpu"), "row 1: the header has the column 'gpus' nowhere"),
        (CLEAN + "\nd,x,soon,1,5\n", "row 6: submit_s: must be a number .* not 'soon'"),
        (CLEAN + "d,x,0,1,-5\n", "row 5: duration_s: must be a number"),
        (CLEAN + "d,x,0,1,nan\n", "row 5: duration_s: must be a number"),
        (CLEAN + "d,x,0,0,5\n", "row 5: gpus: must be a whole number from 1"),
        (CLEAN + "d,x,0,1.5,5\n", "row 5: gpus: must be a whole number from 1"),
        (CLEAN + "d,x,0,1\n", "row 5: duration_s: is empty"),
        (CLEAN + "d,x,0,1,1,500\n", "row 5: has more cells than the header"),
        (CLEAN + "a,x,0,1,5\n", "row 5: job_id: 'a' is in row 2 too"),
        (HEADER + "d,x,0,1,1.500\n", "row 2: duration_s: '1.500' has two readings"),
        (CLEAN.replace("b,y", 'b,"y'), "row 3: has a quote that is not closed"),
        ("PK\x03\x04", "is a workbook"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(tmp_path, text, complaint):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=f"t.csv: {complaint}"):
        read_trace(tmp_path / "t.csv")


def test_the_scheduler_sees_a_rounded_limit():
    durations_s = [0, 900, 901, 3601, 14401, 43201, 86400, 86401]
    limits_s = [900, 900, 3600, 14400, 43200, 86400, 86400, 172800]
    assert [max_runtime_s(seconds) for seconds in durations_s] == limits_s


def test_the_command_writes_the_runs_and_compares(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN + "=d,x,30,1,7200\nhuge,x,0,25,1\n")
    options = ["admin", "simulate", "t.csv", "--nodes", 2, "--gpus-per-node", 8]
    more = ["--out", "o.csv", "--compare-fifo", "--compare-nodes", 3, "--json"]
    done = gardu(*options, *more, cwd=tmp_path)
    assert "job huge (25 GPUs)" in done.stderr
    assert "100%" in done.stderr
    assert (tmp_path / "o.csv").read_text().splitlines() == [
        "job_id,start_s,end_s,nodes",
        "a,0,3000,0",
        "b,3000,1237567,0 1",
        "c,20,32.5,1",
        "'=d,1237567,1244767,0",
    ]
    found = [(f["scheduler"], f["nodes"], f["mean_wait_s"]) for f in json.loads(done.stdout)]
    assert found == [
        ("Gardu", 2, (2990 + 1237537) / 4),
        ("Gardu", 3, (2980 + 2970) / 4),
        ("FIFO", 2, (2990 + 1237547 + 1237537) / 4),
    ]
    refused = gardu(*options, "--out", "t.csv", cwd=tmp_path)
    assert (refused.returncode, (tmp_path / "t.csv").read_text()[: len(CLEAN)]) == (2, CLEAN)


def test_utilisation():
    jobs, cluster = [TraceJob("a", "x", 0, 4, 100), TraceJob("b", "x", 0, 8, 300)], Cluster(1, 8)
    found = figures("", cluster, replay(jobs, cluster, first_come_first_served))
    assert (found.utilisation, found.utilisation_while_waiting) == (0.875, 0.5)


def test_on_a_real_trace_the_waits_are_a_fraction_of_fifos(shared_data):
    jobs, cluster = read_trace(shared_data / "traces/philly_2017.csv")[:1500], Cluster(64, 8)
    ours, fifo = (
        figures("", cluster, replay(jobs, cluster, s)) for s in (plan, first_come_first_served)
    )
    assert ours.mean_wait_s < fifo.mean_wait_s / 5
    assert ours.multi_node_mean_wait_s < fifo.multi_node_mean_wait_s


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3.000", "45"], [3000, 45]),
        (["3.125", "0.5"], [3.125, 0.5]),
        (["3,125", "0.5"], [3125, 0.5]),
    ],
)
def test_the_other_numbers_settle_what_a_mark_means(tmp_path, cells, expected):
    rows = [f"{number};x;0;1;{cell}\n" for number, cell in enumerate(cells)]
    (tmp_path / "t.csv").write_text(HEADER.replace(",", ";") + "".join(rows))
    assert [job.duration_s for job in read_trace(tmp_path / "t.csv")] == expected
