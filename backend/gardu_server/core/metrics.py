"""What this process counts. No label holds a customer's name, id or text."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

REQUESTS = Counter("gardu_http_requests", "Answered requests.", ["method", "route", "status"])
REQUEST_SECONDS = Histogram(
    "gardu_http_request_seconds", "Until the answer begins.", ["route"], buckets=_SECONDS
)
LOOP_SECONDS = Histogram("gardu_loop_seconds", "One pass of a loop.", ["loop"], buckets=_SECONDS)
LOOP_SUCCEEDED_AT = Gauge(
    "gardu_loop_success_timestamp_seconds", "When a pass of a loop last succeeded.", ["loop"]
)
FAILURES = Counter("gardu_background_failures", "Work that failed and will be repeated.", ["work"])
IS_LEADER = Gauge("gardu_scheduler_leader", "1 in the worker that schedules.")
REDIS_UP = Gauge("gardu_redis_up", "0 while a configured Redis cannot be reached.")
REDIS_UP.set(1)
JOB_MOVES = Counter("gardu_job_moves", "Jobs that entered a state.", ["state"])
ATTEMPTS_ENDED = Counter("gardu_attempts_ended", "By whose doing they ended.", ["blame"])
POSTED_IDR = Counter("gardu_ledger_posted_idr", "Rupiah posted to the ledger.", ["kind"])
