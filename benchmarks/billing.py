"""The wallet, a month's reports and its exports, with a million usage records on PostgreSQL.

All are one organisation's, in one month: 10,000 attempts of 100 one-minute records, each with
its ledger entry, over 20 projects and 50 labels, with energy. SQL copies them from one real job.
`gardu api` is a process of its own, and is asked over HTTP; PostgreSQL has its default settings.
Memory is the API's peak resident size while it sends an export, above its size just before.
"""

import statistics
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
from sqlalchemy import text

from gardu import service_log
from gardu_server.core.settings import Settings
from gardu_server.ops.schema import metadata, open_platform
from tests.support.money import run, wib
from tests.support.servers import Postgres, Redis
from tests.support.stacks import Stack
from tests.support.world import World

ATTEMPTS, RECORDS_EACH = 10_000, 100
MONTH, START = "2026-01", wib(2026, 1, 1)
GROUPS = ("day", "project", "member", "label:team", "job", "gpu_type")
_BEGAN = f"{int(START.timestamp())} + a * 240"
_COPIES = {
    "jobs": {"id": "'job_x' || a"},
    "attempts": {"id": "'att_x' || a", "job_id": "'job_x' || a"},
    "meters": {
        "attempt_id": "'att_x' || a",
        "job_id": "'job_x' || a",
        "project": "'p' || a % 20",
        "labels": """'{"team": "t' || a % 50 || '"}'""",
        "started_at": f"to_timestamp({_BEGAN})",
        "seconds": str(60 * RECORDS_EACH),
    },
    "usage_records": {
        "attempt_id": "'att_x' || a",
        "first_second": "r * 60",
        "end_second": "r * 60 + 60",
        "period": f"({_BEGAN} + r * 60) / 900",
    },
    "ledger": {
        "id": "'ent_x' || a || '_' || r",
        "cause": "'x' || a || '_' || r",
        "number": f"10 + a * {RECORDS_EACH} + r",
        "counts_at": f"to_timestamp({_BEGAN} + r * 60)",
    },
}


def fill(world):
    customer = world.customer()
    run(customer, 60)
    with world.platform.write() as tx:
        for table, changes in _COPIES.items():
            columns = [changes.get(c.name, f'"{c.name}"') for c in metadata().tables[table].c]
            names = ", ".join(f'"{c.name}"' for c in metadata().tables[table].c)
            source = f"SELECT * FROM {table}" + " WHERE kind = 'usage'" * (table == "ledger")
            series = f"generate_series(0, {ATTEMPTS - 1}) a"
            if table in ("usage_records", "ledger"):  # In the order of time, as meters write them.
                series += f", generate_series(0, {RECORDS_EACH - 1}) r ORDER BY a * 4 + r"
            copies = f"SELECT {', '.join(columns)} FROM ({source}) s, {series}"
            tx.execute(text(f"INSERT INTO {table} ({names}) {copies}"))
        energy = "SELECT attempt_id, 0, 0, 1, 6000, 4e6, 0, 0, 0, 0, 0, 0, 0 FROM meters"
        tx.execute(text(f"INSERT INTO gpu_totals {energy}"))
        tx.execute(text("ANALYZE"))
    for _ in range(16):  # The wallet works out how long these can last.
        customer.start()
    return customer


def milliseconds(http, route, times):
    taken = []
    for _ in range(times + 1):
        began = time.perf_counter()
        http.get(route).raise_for_status()
        taken.append(1000 * (time.perf_counter() - began))
    return sorted(taken[1:])


def export(http, api, route):
    before_bytes = peak_bytes = api.memory_info().rss
    began, size_bytes, rows = time.perf_counter(), 0, 0
    with http.stream("GET", route) as answer:
        for piece in answer.raise_for_status().iter_bytes():
            size_bytes, rows = size_bytes + len(piece), rows + piece.count(b"\n")
            peak_bytes = max(peak_bytes, api.memory_info().rss)
    took = f"{rows - 1:,} rows, {size_bytes / 1e6:.1f} MB in {time.perf_counter() - began:.1f} s"
    return f"{took}; memory grew by {(peak_bytes - before_bytes) / 1e6:.1f} MB"


def measure(http, api):
    taken = milliseconds(http, "/v1/wallet", 200)
    print(f"wallet: median {statistics.median(taken):.1f} ms, p95 {taken[189]:.1f} ms (target 20)")
    month = f"from={MONTH}-01&to={START.date() + timedelta(days=31)}"
    reports = {f"usage by {name}": f"/v1/usage?{month}&group_by={name}" for name in GROUPS}
    for name, route in (reports | {"statement": f"/v1/statements/{MONTH}"}).items():
        print(
            f"{name}: median {statistics.median(milliseconds(http, route, 5)):.0f} ms (target 1000)"
        )
    for name in ("usage", "focus", "wallet"):
        print(f"{name}.csv: {export(http, api, f'/v1/exports/{name}.csv?month={MONTH}')}")


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        closing(Postgres()) as postgres,
        closing(Redis(Path(name))) as redis,
    ):
        places = {"data_dir": Path(name), "database_url": postgres.new_database()}
        open_platform(Settings(**places), migrate=True).close()
        with closing(World(start=START, **places)) as world:
            customer = fill(world)
            admin_key = world.admin_key
        stack = Stack(Path(name), places | {"redis_url": redis.url})
        api = stack.spawn("api", "api", "--port", stack.port)
        try:
            api.until(stack.is_ready, "gardu api")
            with httpx.Client(
                base_url=stack.url, headers={"Authorization": f"Bearer {customer.key}"}, timeout=600
            ) as http:
                measure(http, psutil.Process(api.process.pid))
                http.headers["Authorization"] = f"Bearer {admin_key}"
                taken = milliseconds(http, f"/v1/admin/finance?month={MONTH}", 5)
                print(
                    f"the operator's report: median {statistics.median(taken):.0f} ms (target 1000)"
                )
        finally:
            api.stop()


if __name__ == "__main__":
    service_log.configure("warning")
    main()
