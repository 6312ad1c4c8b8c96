"""In each round every rank takes one batch, and rank 0 writes the results in order."""

import json
import math
import os
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from gardu.errors import InputError
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.train._recipes.batch_infer.embedding import TextEmbedder
from gardu.train._recipes.batch_infer.generation import Generator
from gardu.train._recipes.batch_infer.preparation import InferencePlan, tokenised_rows_path
from gardu.train._recipes.batch_infer.results import Results, json_line
from gardu.train._recipes.precision import convert_to_fp8
from gardu.train._recipes.prepared import counted, prepared_path
from gardu.train._recipes.ranks import Ranks, joined
from gardu.train._recipes.speed import ModelFlops, Speedometer
from gardu.train._timing import STOPPED_EXIT_CODE, Pace

_OUTPUT_NAME = "results.jsonl"
_SAVE_EVERY_SECONDS = 60  # Only new rows are written, so saving often costs no more.


class _Share(NamedTuple):
    lines: list[bytes]
    row_lengths: list[int]


def infer(recipe: BatchInfer) -> None:
    with joined() as ranks, torch.inference_mode():
        plan = InferencePlan.agreed()
        results = _resumed(plan, ranks) if ranks.rank == 0 else None
        every_seconds = recipe.checkpoint_every_seconds or _SAVE_EVERY_SECONDS
        task = (Generator if recipe.task == "generate" else TextEmbedder)(
            plan.model_folder, recipe, ranks
        )
        if recipe.fp8:
            convert_to_fp8(task.model, ranks.device)
        with closing(Pace(every_seconds)) as pace:
            _run_rounds(task, recipe, plan, ranks, pace, results)
    if results:
        results.move_to(Path(os.environ["GARDU_OUTPUT_DIR"]) / _OUTPUT_NAME)
        ranks.say(f"Wrote {counted(plan.rows, 'row')} to {_OUTPUT_NAME}.")


def _resumed(plan: InferencePlan, ranks: Ranks) -> Results:
    results = Results(prepared_path(_OUTPUT_NAME), plan.fingerprint)
    results.resume()
    if results.rows:
        ranks.say(f"Resumed after row {results.rows}.")
    elif results.has_stale_pieces():
        ranks.say("The data or the model has changed, so the saved rows are made again.")
    return results


def _run_rounds(
    task: Generator | TextEmbedder,
    recipe: BatchInfer,
    plan: InferencePlan,
    ranks: Ranks,
    pace: Pace,
    results: Results | None,
) -> None:
    done = [results.rows if results else 0]
    distributed.broadcast_object_list(done, 0, pace.group)
    size, flops = recipe.batch_size, ModelFlops(task.model)
    # A step is a batch, whatever the number of GPUs.
    speedometer = Speedometer(ranks, math.ceil(plan.rows / size), recipe.peak_tflops, flops.shape)
    with tokenised_rows_path().open("rb") as file:
        lines = islice(file, done[0], None)
        for start in range(done[0], plan.rows, size * ranks.count):
            first = ranks.rank * size
            own = [
                line
                for at, line in enumerate(islice(lines, size * ranks.count))
                if first <= at < first + size
            ]
            torch.manual_seed(hash((recipe.seed, start + first)))
            shares: list[Any] = [None] * ranks.count
            distributed.gather_object(_share(task, own), shares if results else None, 0, pace.group)
            if results:
                results.append([line for share in shares for line in share.lines])
                lengths = [length for share in shares for length in share.row_lengths]
                speedometer.report(
                    math.ceil(results.rows / size),
                    lengths=lengths,
                    flops=flops.forward(lengths),
                    rows=results.rows,
                )
            _save_if_due(pace, results, is_last=start + size * ranks.count >= plan.rows)


def _share(task: Generator | TextEmbedder, lines: list[bytes]) -> _Share:
    rows = [json.loads(line) for line in lines]
    key = "tokens" if isinstance(task, Generator) else "text"
    made = task([row.pop(key) for row in rows]) if rows else []
    for row, result in zip(rows, made, strict=True):
        if not (result.is_finite and all(map(math.isfinite, result.fields.get("embedding", ())))):
            raise InputError(f"model: gives numbers that are not finite for line {row['line']}")
    records = (row | result.fields for row, result in zip(rows, made, strict=True))
    return _Share([json_line(record) for record in records], [result.tokens for result in made])


def _save_if_due(pace: Pace, results: Results | None, *, is_last: bool) -> None:
    verdict = pace.agree()
    if results and (verdict.save or is_last):
        results.save()
        pace.note_snapshot()
    if verdict.stop:
        if results:
            results.wait()
        raise SystemExit(STOPPED_EXIT_CODE)
