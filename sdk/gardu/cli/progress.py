"""A job's latest progress, in one line."""

import json

from gardu.models import Job


def describe_progress(job: Job) -> str | None:
    if not job.progress:
        return None
    figures = {name: value for name, value in job.progress.items() if name != "summary"}
    if isinstance(figures.get("non_finite"), dict):
        figures |= figures.pop("non_finite")
    return json.dumps(figures)
