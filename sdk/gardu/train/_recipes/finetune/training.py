"""The training loop, and its result in the form that peft and transformers load."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.nn.functional import cross_entropy

from gardu.errors import InputError
from gardu.spec.recipes.finetune import Finetune
from gardu.train._checkpointer import Checkpointer
from gardu.train._recipes import lineage
from gardu.train._recipes.finetune.adapters import model_to_train, with_adapter
from gardu.train._recipes.finetune.deepspeed_engine import DeepSpeedEngine
from gardu.train._recipes.finetune.engine import Engine
from gardu.train._recipes.finetune.examples import IGNORED, Examples, Tokens, learnt_count, padded
from gardu.train._recipes.finetune.fsdp_engine import FsdpEngine
from gardu.train._recipes.finetune.preparation import FinetunePlan
from gardu.train._recipes.finetune.tokenizing import give_chat_template
from gardu.train._recipes.losses import in_pieces, require_finite_step, require_finite_weights
from gardu.train._recipes.pretrained import load_model, load_tokenizer
from gardu.train._recipes.ranks import Ranks, joined
from gardu.train._recipes.speed import ModelFlops, Speedometer

_WARMUP_SHARE = 0.03


def train(recipe: Finetune) -> None:
    with joined() as ranks:
        plan = FinetunePlan.agreed()
        trainer = _Trainer(recipe.fitted(1, ranks.count), plan, ranks)
        figures = trainer.train()
        model = gathered_model(trainer.engine, recipe, plan, ranks)
    if model is not None:
        write_outputs(model, recipe, plan, figures)


def learning_rate(recipe: Finetune, step: int, steps: int) -> float:
    peak = recipe.peak_learning_rate
    warmup = int(steps * _WARMUP_SHARE) if recipe.warmup_steps is None else recipe.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shares[recipe.schedule]


class _Trainer:
    def __init__(self, recipe: Finetune, plan: FinetunePlan, ranks: Ranks) -> None:
        self._recipe, self._plan, self._ranks = recipe, plan, ranks
        self._examples = Examples(plan.data_rows, plan.rows_to_hold_out, recipe.seed)
        if recipe.offload != "none" and ranks.device.type == "cuda":
            # The optimizer now runs on the CPU, where torchrun allows each rank one thread.
            cores = int(os.environ.get("PYTHON_CPU_COUNT", len(os.sched_getaffinity(0))))
            cores //= int(os.environ["LOCAL_WORLD_SIZE"])
            torch.set_num_threads(max(1, min(cores, 16)))
        model = model_to_train(plan.model_folder, recipe, ranks)
        self._flops = ModelFlops(model)
        kind = DeepSpeedEngine if recipe.engine == "deepspeed" else FsdpEngine
        self.engine: Engine = kind(model, recipe, ranks)

    def train(self) -> dict[str, Any]:
        recipe, steps = self._recipe, self._plan.steps
        record: dict[str, Any] = {"rows_seen": 0, "fingerprint": self._plan.fingerprint}
        with Checkpointer(
            self.engine.snapshot,
            extras={"record": record},
            every_steps=recipe.checkpoint_every_steps,
            every_seconds=recipe.checkpoint_every_seconds,
        ) as saves:
            if self._ranks.rank == 0:
                lineage.record(recipe.name, self._plan.fixed | {"data": self._plan.fingerprint})
            if done := saves.resume():
                self._take_up(done, record)
            if "held_out_loss_before" not in record:
                record["held_out_loss_before"] = self._held_out_loss("before")
            speedometer = Speedometer(self._ranks, steps, recipe.peak_tflops, self._flops.shape)
            for step in range(done + 1, steps + 1):
                rows = self._examples.batch(record["rows_seen"], recipe.global_batch)
                loss, grad_norm = self._step(step, rows, learning_rate(recipe, step, steps))
                record["rows_seen"] += len(rows)
                lengths = [len(row) for row in rows]
                flops = self._flops.training(lengths)
                speedometer.report(
                    step, lengths=lengths, flops=flops, loss=loss, grad_norm=grad_norm
                )
                saves.step(step)
            saves.save(max(done, steps))
            record["held_out_loss_after"] = self._held_out_loss("after")
        del record["fingerprint"]
        return {"steps": max(done, steps)} | record

    def _take_up(self, step: int, record: dict[str, Any]) -> None:
        self.engine.restore(step, lambda: self._step(step, [], 0.0))
        self._ranks.say(f"Resumed after step {step}, with {record['rows_seen']} rows seen.")
        if record["fingerprint"] != self._plan.fingerprint:
            self._ranks.say("The data or the model has changed, so the data starts at its top.")
            record.clear()
            record |= {"rows_seen": 0, "fingerprint": self._plan.fingerprint}

    def _step(self, step: int, rows: list[Tokens], rate: float) -> tuple[float, float]:
        """The loss is the mean over the whole batch's learnt tokens, however they are spread."""
        ranks, passes = self._ranks, self._recipe.layout.grad_accum or 1
        torch.manual_seed(hash((self._recipe.seed, step, ranks.rank)))  # For dropout.
        count = max(1, sum(map(learnt_count, rows)))
        total = torch.zeros((), device=ranks.device)
        for number, loss in enumerate(self._summed_losses(rows, passes), 1):
            self.engine.backward(loss * (ranks.count / count), is_last=number == passes)
            total += loss.detach()
        distributed.all_reduce(total)
        mean, grad_norm = float(total) / count, self.engine.step(rate)
        require_finite_step(step, mean, grad_norm)
        return mean, grad_norm

    def _held_out_loss(self, when: str) -> float | None:
        if not (rows := self._examples.held_out()):
            return None
        passes = math.ceil(len(rows) / self._ranks.count / (self._recipe.layout.micro_batch or 1))
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        self.engine.model.eval()
        with torch.no_grad():
            for loss in self._summed_losses(rows, passes):
                total += loss
        self.engine.model.train()
        distributed.all_reduce(total)
        mean = float(total) / sum(map(learnt_count, rows))
        self._ranks.say(f"held-out loss {when} training: {mean:.6f}")
        if not math.isfinite(mean):
            raise InputError(f"the held-out loss {when} training is {mean}; the model is unusable")
        return mean

    def _summed_losses(self, rows: list[Tokens], passes: int) -> Iterator[torch.Tensor]:
        # Dealt by length, so that ranks have like work and a pass has little padding.
        own = sorted(rows, key=len, reverse=True)[self._ranks.rank :: self._ranks.count]
        size = self._recipe.layout.micro_batch or 1
        for start in range(0, passes * size, size):
            inputs, labels = padded(own[start : start + size], self._ranks.device)
            # Padding on the right needs no mask, and without one SDPA uses its fastest kernel.
            logits = self.engine.model(input_ids=inputs, use_cache=False).logits
            loss = in_pieces(_summed_loss, logits.flatten(0, 1), labels.flatten())
            del logits  # Or they would outlive their use in the backward pass.
            yield loss


def _summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")


def gathered_model(engine: Engine, recipe: Finetune, plan: FinetunePlan, ranks: Ranks) -> Any:
    """On rank 0, a plain copy on the CPU with the trained weights. Elsewhere None."""
    model, weights = None, {}
    if ranks.rank == 0:
        model = with_adapter(load_model(plan.model_folder, "auto"), recipe)
        weights = dict(model.named_parameters())
    for name, whole in engine.whole_weights():
        if model is not None:
            weights[name].data = whole.to("cpu", weights[name].dtype, copy=True)
    return model


def write_outputs(
    model: Any, recipe: Finetune, plan: FinetunePlan, figures: dict[str, Any]
) -> None:
    output = Path(os.environ["GARDU_OUTPUT_DIR"])
    tokenizer = load_tokenizer(plan.model_folder)
    if plan.uses_chat_template:
        give_chat_template(tokenizer)
    require_finite_weights(weight for weight in model.parameters() if weight.requires_grad)
    if recipe.method != "full":
        # Not the node's cache, which is where it was loaded from.
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = recipe.model, recipe.revision
        model.save_pretrained(output / "adapter", save_embedding_layers=False)
        (output / "adapter" / "README.md").unlink(missing_ok=True)  # A blank form.
        tokenizer.save_pretrained(output / "adapter")
    if recipe.method == "full" or recipe.merge:
        whole = model if recipe.method == "full" else model.merge_and_unload()
        if recipe.merge:
            require_finite_weights(whole.parameters())
        whole.save_pretrained(output / "model", max_shard_size="5GB")
        tokenizer.save_pretrained(output / "model")
    (output / "metrics.json").write_text(json.dumps(figures, indent=2) + "\n")
