"""Text for a terminal. It imports no library, so that `glance` can use it."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from gardu.money import format_idr

JOBS_LISTED = 20


def plain(text: str) -> str:
    """Keep other people's text from steering the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def tell(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def local_time(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else "-"


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns that never wrap or cut a value, so ids survive a copy or a pipe."""
    cells = [["-" if cell is None else plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_jobs(jobs: Iterable[Mapping[str, Any]], *, as_json: bool) -> None:
    """As the API gives them."""
    if as_json:
        print(json.dumps(list(jobs), indent=2))
    else:
        header = "ID NAME STATE GPUS PAID SUBMITTED REASON PLACE STARTS"
        print_rows([header.split(), *map(_job_row, jobs)])


def shape_of(job: Mapping[str, Any]) -> str:
    tier = " spot" if job["tier"] == "spot" else ""
    return f"{job['nodes']}×{job['gpus_per_node']} {job['gpu_type']}{tier}"


def _job_row(job: Mapping[str, Any]) -> Sequence[object]:
    place = job["queue"] or {}
    created, starts = (
        local_time(datetime.fromisoformat(text) if text else None)
        for text in (job["created_at"], place.get("estimated_start_at"))
    )
    paid = format_idr(job["cost_idr"] - job["refunded_idr"])
    waiting = (job["reason"] or {}).get("code"), place.get("position"), starts
    return job["id"], job["name"], job["state"], shape_of(job), paid, created, *waiting
