"""The model as a method trains it: whole, with a LoRA adapter, or with one on a 4-bit base."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from gardu.errors import FieldError, InputError
from gardu.messages import Message, verbatim
from gardu.spec.recipes.finetune import Finetune
from gardu.train._recipes.precision import convert_to_fp8
from gardu.train._recipes.pretrained import in_brief, load_model
from gardu.train._recipes.ranks import Ranks


def model_to_train(folder: Path, recipe: Finetune, ranks: Ranks) -> Any:
    """Unless it is quantised it stays on the CPU, where a node's ranks share its mapped files."""
    if recipe.method == "qlora":
        model = _quantised(folder, ranks)
    else:
        model = load_model(folder, "auto" if recipe.method == "full" else ranks.dtype)
    if recipe.fp8:
        convert_to_fp8(model, ranks.device)
    if recipe.layout.activation_checkpointing:
        # The newer kind checks the shapes of saved weights, which ZeRO-3 has freed by then.
        is_zero_3 = recipe.engine == "deepspeed" and recipe.layout.zero_stage == 3
        with warnings.catch_warnings(action="ignore"):  # Its new name is only in late versions.
            model.gradient_checkpointing_enable({"use_reentrant": is_zero_3})
    return with_adapter(model, recipe).train()


def with_adapter(model: Any, recipe: Finetune) -> Any:
    if recipe.method == "full":
        return model
    import peft

    layers = [name for name, _ in model.named_modules()]
    targets = [name for name in recipe.lora_targets if name != "all-linear"]
    for target in targets:  # peft is content if any one of them matches.
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            leaves = (name for name, weight in model.named_parameters() if weight.ndim == 2)
            known = ", ".join(dict.fromkeys(name.split(".")[-2] for name in leaves))
            raise InputError(Message("recipes.no_lora_target", target=target, known=known))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora_rank,
        lora_alpha=recipe.lora_alpha or 2 * recipe.lora_rank,
        lora_dropout=recipe.lora_dropout,
        target_modules=targets or "all-linear",
    )
    torch.manual_seed(recipe.seed)  # Every rank must start from the same adapter.
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise FieldError("lora_targets", verbatim(in_brief(error))) from None


def _quantised(folder: Path, ranks: Ranks) -> Any:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=ranks.dtype,
        bnb_4bit_quant_storage=ranks.dtype,  # Packed in the others' type, it shards like them.
    )
    model = load_model(folder, ranks.dtype, quantization_config=nf4, device_map={"": ranks.device})
    for layer in model.modules():
        # Or an evaluation on some CPUs would repack the weights in a form that cannot be trained.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model
