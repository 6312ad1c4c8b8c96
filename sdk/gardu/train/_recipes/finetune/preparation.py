"""Checks and tokenises every row, then fetches and checks the model."""

import math
from typing import Any

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes import lineage, room
from gardu.train._recipes.finetune.adapters import with_adapter
from gardu.train._recipes.finetune.examples import write_examples
from gardu.train._recipes.finetune.reading import Reader
from gardu.train._recipes.prepared import GangPlan, counted, path_of, prepared_path, remark
from gardu.train._recipes.pretrained import Pretrained, data_path

_HELD_OUT_SHARE, _MOST_HELD_OUT_ROWS = 0.05, 500


class FinetunePlan(GangPlan):
    data_rows: int
    rows_to_hold_out: int
    steps: int
    uses_chat_template: bool
    fixed: dict[str, object]  # What a job that goes on from this one must keep.


def check_and_fetch(recipe: Finetune) -> None:
    data = data_path(recipe)
    eval_data = path_of(recipe.eval_data, "eval_data") if recipe.eval_data else None
    pretrained = Pretrained(recipe, is_causal=True)
    reader = Reader(recipe, pretrained)
    data_rows = write_examples(reader.read(data))
    own_rows = write_examples(reader.read(eval_data)) if eval_data else 0
    rows_to_hold_out = 0 if eval_data else _rows_to_hold_out(recipe, data_rows)
    training_rows = data_rows - rows_to_hold_out
    steps = recipe.steps or math.ceil((recipe.epochs or 1) * training_rows / recipe.global_batch)
    fixed = _fixed(recipe, pretrained)
    lineage.require_continuable(recipe.name, fixed, steps, reader.digest.hexdigest())
    _require_room(with_adapter(pretrained.checked_model(), recipe), pretrained.tokenizer, recipe)
    remark(
        f"Training on {counted(training_rows, 'row')} for {counted(steps, 'step')}, "
        f"with {own_rows + rows_to_hold_out} held out."
    )
    FinetunePlan(
        model_folder=pretrained.folder,
        fingerprint=reader.digest.hexdigest(),
        data_rows=data_rows,
        rows_to_hold_out=rows_to_hold_out,
        steps=steps,
        uses_chat_template=reader.uses_chat_template,
        fixed=fixed,
    ).save()


def _fixed(recipe: Finetune, pretrained: Pretrained) -> dict[str, object]:
    config = pretrained.config.get_text_config()
    sizes = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
    adapter = {"lora_rank": recipe.lora_rank, "lora_targets": sorted(recipe.lora_targets)}
    method = (
        {"method": "full"} if recipe.method == "full" else {"method": "lora or qlora"} | adapter
    )
    return {f"a model of {name}": getattr(config, name, None) for name in sizes} | method


def _rows_to_hold_out(recipe: Finetune, data_rows: int) -> int:
    if recipe.eval_rows is None:
        return min(math.ceil(data_rows * _HELD_OUT_SHARE), _MOST_HELD_OUT_ROWS, data_rows - 1)
    if recipe.eval_rows >= data_rows:
        raise InputError(Message("recipes.eval_rows_too_many", data_rows=data_rows))
    return recipe.eval_rows


def _require_room(model: Any, tokenizer: Any, recipe: Finetune) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    tokenizer.save_pretrained(folder := prepared_path("tokenizer"))
    tokenizer_bytes = sum(path.stat().st_size for path in folder.iterdir())
    result_bytes = sum(weight.nbytes for weight in trained) + tokenizer_bytes
    if recipe.merge:
        result_bytes += sum(weight.nbytes for weight in frozen) + tokenizer_bytes
    weights = sum(weight.numel() for weight in trained)
    room.require_room(result_bytes, weights * room.CHECKPOINT_BYTES_PER_WEIGHT)
