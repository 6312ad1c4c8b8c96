"""Every page with 100,000 jobs and 1,000 nodes on PostgreSQL, and a 100 MB log in Chromium.

All the jobs are one organisation's, in the month that the pages show: 97,000 have ended, 1,000 run
and 2,000 wait. SQL copies them, with their attempts, usage and ledger entries, from real ones. Each
GPU has two readings. The time is the median of five, from the request to the last byte.
"""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import text

from gardu import service_log
from gardu_server.core.settings import Settings
from gardu_server.jobs import logs
from gardu_server.ops.schema import metadata, open_platform
from tests.support.chromium import chromium, new_tab
from tests.support.dashboard import furnished, operators_link, paths_of, signed_in
from tests.support.servers import Postgres

ENDED, RUNNING, WAITING, NODES, ORGS = 97_000, 1_000, 2_000, 1_000, 200
LOG_BYTES, PIECE_BYTES = 10**8, 250_000
MORE_PATHS = [f"/billing/usage?by={by}" for by in ("member", "gpu_type", "label", "job")]
MORE_PATHS += [f"/jobs?state={state}" for state in ("queued", "running", "cancelled")]
# The longest time between two frames, in which the tab could not have answered.
WATCH_FRAMES = """() => {
  let last = performance.now();
  window.longest = 0;
  const tick = (now) => {
    longest = Math.max(longest, now - last);
    last = now;
    requestAnimationFrame(tick);
  };
  requestAnimationFrame(tick);
}"""


def copy(tx, table, where, count, **changes):
    columns = [column.name for column in metadata().tables[table].c]
    names = ", ".join(f'"{name}"' for name in columns)
    values = ", ".join(changes.get(name, f'"{name}"') for name in columns)
    series = f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {count})"
    source = f"(SELECT * FROM {table} WHERE {where} LIMIT 1) s, c"
    tx.execute(text(f"{series} INSERT INTO {table} ({names}) SELECT {values} FROM {source}"))


def copy_job(tx, job_id, count, mark):
    """The ids sort before the real jobs', which the lists then show first."""
    job, attempt = f"'job_0{mark}' || n", f"'att_0{mark}' || n"
    of_job = f"job_id = '{job_id}'"
    of_attempt = f"attempt_id IN (SELECT id FROM attempts WHERE {of_job})"
    copy(tx, "jobs", f"id = '{job_id}'", count, id=job)
    copy(tx, "attempts", of_job, count, id=attempt, job_id=job)
    copy(tx, "seats", of_attempt, count, attempt_id=attempt)
    groups = {"project": "'p' || n % 20", "labels": """'{"team": "t' || n % 50 || '"}'"""}
    copy(tx, "meters", of_job, count, attempt_id=attempt, job_id=job, **groups)
    copy(tx, "usage_records", of_attempt, count, attempt_id=attempt, period="period - n % 1700")
    entry = {"id": f"'ent_{mark}' || n", "cause": f"'{mark}' || n", "job_id": job}
    number = f"-n - {10**6 * ord(mark)}"
    copy(tx, "ledger", f"{of_job} AND kind = 'usage'", count, number=number, **entry)
    copy(tx, "audit_log", "action = 'attempt.charged'", count, id=f"'aud_0{mark}' || n")


def fill(world, ids):
    with world.platform.write() as tx:
        copy_job(tx, ids["done_id"], ENDED, "1")
        copy_job(tx, ids["job_id"], RUNNING, "2")
        copy_job(tx, ids["waiting_id"], WAITING, "3")
        copy(tx, "orgs", "true", ORGS, id="'org_x' || n", name="'PT ' || n")
        node = {"id": "'node_x' || n", "name": "'x' || n", "credential_hash": "NULL"}
        copy(tx, "nodes", "name = 'gpu-a0'", NODES, leaf="'leaf-' || n / 32", **node)
        gpu = {"device": "n % 8", "job_id": "NULL"}
        for again in "ab":
            reading = {"id": f"substr(id, 1, 11) || '{again}' || n", "node": "'x' || (n + 7) / 8"}
            copy(tx, "gpu_samples", "node = 'gpu-a2'", 8 * NODES, **gpu, **reading)
        claim = {"node_id": "'node_x' || (n + 7) / 8", "device": "n % 8"}
        copy(tx, "claims", "true", 6 * NODES, **claim)
    with world.platform.engines.writer.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text("VACUUM ANALYZE"))


def median_ms(http, path):
    def timed():
        began = time.perf_counter()
        http.get(path).raise_for_status()
        return 1000 * (time.perf_counter() - began)

    return statistics.median([timed() for _ in range(6)][1:])


def long_log(world, customer, job_id, http):
    piece = "".join(f"step {n:>8}  loss 0.123456  lr 3e-4  41000 tokens/s\n" for n in range(5000))
    piece, problems = piece[:PIECE_BYTES], []
    with chromium() as browser:
        tab = new_tab(browser, world.url, problems)
        tab.goto(operators_link(world, customer))
        tab.goto(f"/jobs/{job_id}")
        tab.evaluate(WATCH_FRAMES)
        began = time.perf_counter()
        for line in [piece] * (LOG_BYTES // PIECE_BYTES) + ["the very end"]:
            world.write(logs.note, job_id, line)
        tab.locator("#log", has_text="the very end").wait_for(timeout=600_000)
        seconds, longest_ms = time.perf_counter() - began, tab.evaluate("longest")
        print(f"100 MB written and followed in {seconds:.1f} s; longest frame {longest_ms:.0f} ms")
        began = time.perf_counter()
        tab.reload()
        print(f"its page loads in Chromium in {1000 * (time.perf_counter() - began):.0f} ms")
    print(f"its page: {median_ms(http, f'/jobs/{job_id}'):.0f} ms; problems: {problems}")
    print(f"a search of all of it: {median_ms(http, f'/jobs/{job_id}/log?q=very+end'):.0f} ms")


def main():
    with tempfile.TemporaryDirectory() as name, closing(Postgres()) as postgres:
        places = {"data_dir": Path(name), "database_url": postgres.new_database()}
        open_platform(Settings(**places), migrate=True).close()
        world, customer, ids = furnished(**places)
        with closing(world):
            fill(world, ids)
            http = signed_in(world, operators_link(world, customer), "id").http
            taken = {path: median_ms(http, path) for path in paths_of(ids) + MORE_PATHS}
            median = statistics.median(taken.values())
            print(f"{len(taken)} pages: median {median:.0f} ms (target 300)")
            for path in sorted(taken, key=taken.get, reverse=True)[:14]:
                print(f"{taken[path]:6.0f} ms  {path}")
            long_log(world, customer, ids["job_id"], http)


if __name__ == "__main__":
    service_log.configure("warning")
    main()
