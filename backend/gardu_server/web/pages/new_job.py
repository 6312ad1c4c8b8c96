"""The form for a job, with its estimate and the same request as curl and Python."""

import json
import shlex
from typing import Any

from gardu.spec.job import JobSpec
from gardu.spec.recipes.shapes import KNOWN
from gardu_server.billing import account_status, cpu_prices, prices
from gardu_server.core.paging import PageRequest
from gardu_server.core.platform import Tx
from gardu_server.identity import accounts
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import service
from gardu_server.web import formats, forms
from gardu_server.web.context import FAILURES, PageContext, problem_of
from gardu_server.web.routing import PageData, page

MODES = "command", "pretrain", "finetune", "batch-infer", "yaml"
_EXAMPLE_COMMAND = 'for i in 1 2 3 4 5; do echo "step $i"; sleep 1; done'
_DEFAULTS = {"name": "hello", "nodes": "1", "gpus_per_node": "1", "max_runtime": "1h"}


@page("/new-job", "customer/new_job", Permission.RUN_JOBS)
def new_job(ctx: PageContext, tx: Tx) -> PageData:
    types = prices.list_gpu_types(tx, ctx.org_id, PageRequest(200)).items
    mode = ctx.query.get("mode", "yaml" if ctx.query.keys() & {"again", "spec"} else "command")
    mode = mode if mode in MODES else "command"
    if not ctx.was_sent("job"):
        ctx.form = _initial_form(ctx, tx, mode, types[0].name if len(types) == 1 else "")
    data: dict[str, Any] = {"estimate": None, "problem": None, "body": None}
    try:
        spec = JobSpec.model_validate(forms.body_of(ctx.form))
        data |= _as_code(ctx, spec)
        data["estimate"] = service.estimate(tx, ctx.caller, spec)
    except FAILURES as error:
        data["problem"] = problem_of(error)
    return data | {
        "mode": mode,
        "modes": MODES,
        "types": types,
        "has_cpu_price": cpu_prices.current(tx).price_idr_per_cpu_hour is not None,
        "projects": accounts.project_names(tx, ctx.org_id),
        "models": list(KNOWN),
        "wallet": account_status.wallet_view(tx, ctx.org_id),
    }


def _initial_form(ctx: PageContext, tx: Tx, mode: str, gpu_type: str) -> dict[str, str]:
    draft = {"_form": "job", **_DEFAULTS, "gpu_type": gpu_type}
    if mode == "command":
        return draft | {"command": _EXAMPLE_COMMAND}
    if mode != "yaml":
        return draft | {"name": mode, "recipe.name": mode, "recipe.model": "debug"}
    spec: dict[str, Any] = {"name": "hello", "command": _EXAMPLE_COMMAND, "max_runtime": "1h"}
    if job_id := ctx.query.get("again"):
        spec = service.spec_of(tx, ctx.caller, job_id)
    return {"_form": "job", "spec:yaml": ctx.query.get("spec") or formats.as_yaml(spec)}


def _as_code(ctx: PageContext, spec: JobSpec) -> dict[str, Any]:
    body = spec.model_dump(mode="json", exclude_unset=True)
    route, call = ("sweeps", "submit_sweep") if spec.sweep else ("jobs", "submit")
    data = shlex.quote(json.dumps(body, indent=2, ensure_ascii=False))
    curl = [f"curl {ctx.site_url}/v1/{route}", '-H "Authorization: Bearer $GARDU_API_KEY"']
    python = [
        "from gardu import Client\n",
        "spec = {",
        *(f"    {key!r}: {value!r}," for key, value in body.items()),
        "}",
        f"client = Client({ctx.site_url!r})",
        f"print(client.{call}(spec).id)",
    ]
    return {
        "body": body,
        "curl": " \\\n  ".join([*curl, f"-d {data}"]),
        "python": "\n".join(python),
    }
