"""Writes the adapter or the model, in the form that peft and transformers load."""

import json
import os
from pathlib import Path
from typing import Any

from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.finetune.adapters import with_adapter
from gardu.train._recipes.finetune.engine import Engine
from gardu.train._recipes.finetune.preparation import FinetunePlan
from gardu.train._recipes.finetune.tokenizing import give_chat_template
from gardu.train._recipes.losses import require_finite_weights
from gardu.train._recipes.pretrained import load_model, load_tokenizer
from gardu.train._recipes.ranks import Ranks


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
