"""Runs the recipes that take a Hugging Face model, through the platform."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from gardu.models import Job
from gardu.spec.loading import load_spec
from tests.support.processes import ROOT


@dataclass
class Finished:
    job: Job
    log: str
    output: Path

    @property
    def losses(self):
        """By step. A step that was taken again has its later loss."""
        found = re.findall(r"step (\d+)/\d+  loss (\S+)", self.log)
        return {int(step): float(loss) for step, loss in found}


def finish(client, folder, recipe, *, code=None, state="succeeded", **spec):
    """Runs on two nodes, and downloads the outputs to `folder`."""
    spec = {"recipe": recipe, "nodes": 2} | spec
    submitted = client.submit(spec | ({"code": client.upload_code(code).id} if code else {}))
    log = "".join(client.logs(submitted.id, follow=True))
    job = client.job(submitted.id)
    assert job.state == state, f"{job.reason}\n{log}"
    client.download(job.id, folder / "output")
    return Finished(job, log, folder / "output")


def example_recipe(name):
    return load_spec(ROOT / "examples" / name / "job.yaml").recipe.model_dump(mode="json")


def require_hub(model):
    import httpx2
    import huggingface_hub

    try:
        huggingface_hub.model_info(model, timeout=30)
    except (OSError, httpx2.HTTPError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached for {model}: {error!r}")


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_json_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))


def metrics_of(run):
    return json.loads((run.output / "metrics.json").read_text())
