"""Which of an earlier job's files a later one gets, and where."""

import pytest

from gardu.files import output_layout
from gardu.models import Entry
from gardu_agent.attempts.earlier_jobs import entries_for

LINKS = {"best": "runs/9", "runs/9/words": "../../words", "loop": "loop/x", "out": "/etc"}
FILES = "words", "runs/9/weights", "runs/90/weights"


def file(path, content="x"):
    return Entry(path, "file", 1, 0o644, 0, None, [content])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("runs/90", {"runs/90/weights"}),
        ("best", {"best", "runs/9/weights", "runs/9/words", "words"}),
        ("best/weights", {"best", "runs/9/weights"}),
        ("loop", {"loop"}),
        ("out/passwd", {"out"}),
        ("run", set()),
        ("", {*LINKS, *FILES}),
    ],
)
def test_a_folder_comes_with_what_its_links_lead_to(path, expected):
    laid_out = {name: file(f"0/output/{name}") for name in FILES}
    laid_out |= {name: Entry("", "link", 0, 0o777, 0, to, []) for name, to in LINKS.items()}
    assert {entry.path for entry in entries_for(laid_out, [path])} == expected


def test_a_model_stays_in_its_place_when_nodes_disagree():
    stored = ["1/output/model/a", "1/output/model/b", "1/output/log/1", "0/output/model/a"]
    merged = output_layout.merge(file(path, path) for path in [*stored, "0/output/log"])
    assert {name: entry.path[0] for name, entry in merged.items()} == {
        "model/a": "0",
        "model/b": "1",
        "log": "0",
    }
