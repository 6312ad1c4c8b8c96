"""Published training runs as requests to the planner. The folder's README credits each source."""

import csv
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from gardu.planner import plans
from gardu.planner.request import PlanRequest
from gardu.spec.recipes.shapes import Shape

DATA = Path(__file__).parents[2] / "shared" / "data" / "planner"


class Run(NamedTuple):
    model: str
    request: dict
    tokens_per_s_per_gpu: float
    memory_gib: float | None = None

    def option(self):
        return plans.plan(PlanRequest.model_validate(self.request)).options[0]


def _rows(folder, name):
    shapes = json.loads((folder / f"{name}_models.json").read_text())
    [file] = folder.glob(f"{name}_*runs.csv")
    return [(row, shapes[row["model"]]) for row in csv.DictReader(file.read_text().splitlines())]


def published(folder):
    return json.loads((folder / "published.json").read_text())


def playbook(folder):
    keys = "dp", "tp", "pp", "zero_stage", "micro_batch", "grad_accum"
    return [
        Run(
            row["model"],
            {"model": shape, "engine": "nanotron", "gpu_type": "h100", "gpus": int(row["gpus"])}
            | {"seq_len": row["seq_len"], "layout": {key: row[key] for key in keys}},
            float(row["tokens_per_s_per_gpu"]),
            float(row["peak_memory_gib"]),
        )
        for row, shape in _rows(folder, "ultrascale")
        if row["status"] == "ok"
    ]


def mpt(folder):
    runs = []
    for row, shape in _rows(folder, "mpt"):
        layout = {
            key: row[key] for key in ("micro_batch", "grad_accum", "activation_checkpointing")
        }
        layout["zero_stage"] = 3 if row["sharding"] == "FULL_SHARD" else 2
        request = {key: row[key] for key in ("gpu_type", "gpus", "seq_len")}
        request["precision"] = row["precision"].removeprefix("amp_")
        request |= {"model": shape, "layout": layout}
        runs.append(Run(row["model"], request, float(row["tokens_per_s_per_gpu"])))
    return runs


def megatron(folder):
    """The micro-batch is not published: a rank's whole share, or 1 in a pipeline."""
    runs = []
    for row in published(folder)["megatron_weak_scaling"]["rows"]:
        shape = {key: row[key] for key in ("layers", "hidden", "heads")}
        shape |= {"ffn": 4 * row["hidden"], "vocab": 131072}
        shape |= {"gated_mlp": False, "tied_embeddings": True}
        layout = {key: row[key] for key in ("dp", "tp", "pp")} | {"zero_stage": 1}
        layout["micro_batch"] = 1 if row["pp"] > 1 else row["global_batch"] // row["dp"]
        request = {"model": shape, "engine": "megatron", "gpu_type": "h100", "layout": layout}
        request["global_batch"] = row["global_batch"]
        flops = Shape(**shape).training_flops_per_token(4096)
        runs.append(Run(row["model"], request, row["tflops_per_gpu"] * 1e12 / flops))
    return runs


def torchtitan(folder):
    """Those with no context parallelism. Its selective recomputing counts as none."""
    runs = []
    for row in published(folder)["torchtitan_llama3"]["rows"]:
        if row["cp"] == 1:
            micro_batch = row["local_batch"] if row["pp"] == 1 else 1
            layout = {"dp": row["fsdp"], "tp": row["tp"], "pp": row["pp"], "zero_stage": 3}
            layout |= {"micro_batch": micro_batch, "grad_accum": row["local_batch"] // micro_batch}
            layout["activation_checkpointing"] = row["checkpointing"] == "full"
            request = {"model": row["model"], "seq_len": row["seq_len"], "gpu_type": "h100"}
            request |= {"precision": "fp8" if "float8" in row["options"] else "bf16"}
            runs.append(
                Run(row["model"], request | {"layout": layout}, row["tokens_per_s_per_gpu"])
            )
    return runs


def torchtune(folder):
    """Its adapter runs on GPUs in the catalogue, taken to recompute activations."""
    return [
        Run(
            row["model"],
            {"model": row["model"], "task": row["method"], "gpu_type": row["gpu"]}
            | {"gpus": row["gpus"]}
            | {"layout": {"micro_batch": 2, "grad_accum": 1, "activation_checkpointing": True}},
            row["tokens_per_s"] / row["gpus"],
            row["peak_memory_gib"],
        )
        for row in published(folder)["finetune_measured"]["rows"]
        if "lora" in row["method"] and row["gpu"] != "A6000"
    ]


def rivals(runs):
    """The runs of one model on one count of GPUs, as their places in the list."""
    groups = defaultdict(list)
    for place, run in enumerate(runs):
        groups[run.model, run.request["gpus"]].append(place)
    return list(groups.values())


def errors(predicted, measured):
    """The median and the 90th percentile."""
    sizes = [abs(guess / truth - 1) for guess, truth in zip(predicted, measured, strict=True)]
    return statistics.median(sizes), statistics.quantiles(sizes, n=10, method="inclusive")[8]


def shares_of_best(runs, predicted):
    """In each group, the measured speed of the run that is predicted fastest, over the best."""
    speeds = [run.tokens_per_s_per_gpu for run in runs]
    return [
        speeds[max(group, key=predicted.__getitem__)] / max(speeds[place] for place in group)
        for group in rivals(runs)
    ]
