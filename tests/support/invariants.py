from sqlalchemy import text

LEAKS = {
    "unfinished jobs": "jobs WHERE finished_at IS NULL",
    "open attempts": "attempts WHERE closed_at IS NULL",
    "open meters": "meters WHERE closed_at IS NULL",
    "dependencies": "dependencies",
    "holds": "holds",
    "claimed GPUs": "claims",
    "claimed processors": "cpu_claims",
    "deliveries": "delivering",
}


def assert_nothing_leaks(tx):
    """For when every job should have ended."""
    found = {name: tx.scalar(text(f"SELECT count(*) FROM {rows}")) for name, rows in LEAKS.items()}
    assert not any(found.values()), found


def complaints(logged):
    """Of what `structlog.testing.capture_logs` has caught."""
    return [line for line in logged if line["log_level"] != "info"]
