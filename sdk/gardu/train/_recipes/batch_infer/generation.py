"""Answers prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList

from gardu.errors import InputError
from gardu.messages import Message
from gardu.spec.recipes.batch_infer import BatchInfer
from gardu.train._recipes import chat_templates
from gardu.train._recipes.batch_infer.results import Result
from gardu.train._recipes.conversations import Conversation
from gardu.train._recipes.prepared import path_of
from gardu.train._recipes.pretrained import in_brief, load_model, load_tokenizer
from gardu.train._recipes.ranks import Ranks
from gardu.train._recipes.rendering import rendered, unformatted, views


class Generator:
    def __init__(self, folder: Path, recipe: BatchInfer, ranks: Ranks) -> None:
        self._device, self._tokenizer = ranks.device, tokenizer_of(folder, recipe)
        self.model = load_model(folder, ranks.dtype).to(ranks.device)
        if recipe.adapter:
            adapter = path_of(recipe.adapter, "adapter")
            self.model = with_saved_adapter(self.model, adapter).merge_and_unload()
        own = self.model.generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), self._tokenizer.eos_token_id]
        self._end_ids = [id for id in ends if id is not None]
        self._pad_id = self._end_ids[0] if self._end_ids else 0
        sampling = {"temperature": recipe.temperature, "top_p": recipe.top_p, "top_k": 0}
        # In place of the model's own, whose sampling and penalties would mix with the job's.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=recipe.max_new_tokens,
            eos_token_id=self._end_ids or None,
            pad_token_id=self._pad_id,
            do_sample=recipe.temperature > 0,
            use_cache=True,
            **(sampling if recipe.temperature else {}),
        )

    def __call__(self, prompts: list[list[int]]) -> list[Result]:
        inputs = _left_padded(prompts, self._pad_id, self._device)
        are_finite = torch.ones(len(prompts), dtype=torch.bool, device=self._device)

        def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # The likeliest token of NaN scores would be the first, and pass for an answer.
            are_finite.logical_and_(scores.amax(-1).isfinite())
            return scores

        made: torch.Tensor = self.model.generate(
            **inputs, logits_processor=LogitsProcessorList([watch]), synced_gpus=False
        )
        answers = made[:, inputs["input_ids"].shape[1] :].tolist()
        return list(map(self._result, prompts, answers, are_finite.tolist()))

    def _result(self, prompt: list[int], answer: list[int], is_finite: bool) -> Result:
        end = next((at for at, id in enumerate(answer) if id in self._end_ids), None)
        count = len(answer) if end is None else end + 1
        fields = {
            "output": self._tokenizer.decode(answer[:end], skip_special_tokens=True),
            "finish_reason": "length" if end is None else "stop",
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
        }
        return Result(fields, len(prompt) + count, is_finite)


def tokenizer_of(folder: Path, recipe: BatchInfer) -> Any:
    """With the chat format that the adapter was trained in, if it has one."""
    tokenizer = load_tokenizer(folder)
    if recipe.adapter:
        template = path_of(recipe.adapter, "adapter") / "chat_template.jinja"
        if template.is_file():
            tokenizer.chat_template = template.read_text(encoding="utf-8")
    return tokenizer


def prompt_text(tokenizer: Any, asked: Conversation, recipe: BatchInfer, is_chat: bool) -> str:
    if recipe.system_prompt and asked.turns[0]["role"] != "system":
        system = {"role": "system", "content": recipe.system_prompt}
        asked = replace(asked, turns=[system, *asked.turns])
    if not is_chat and recipe.chat_template and asked.beyond_text():
        # As `finetune` would write it. Here the tokenizer adds the first token itself.
        plain = {"chat_template": chat_templates.PLAIN, "bos_token": ""}
        asked, is_chat = replace(asked, variables=plain), True
    if is_chat:
        whole, *_ = views(tokenizer, asked, is_open=True)
        return rendered(tokenizer, whole.conversation, is_open=True)
    # A base model is left to go on with the text. Otherwise it is as `finetune` writes it.
    return unformatted(asked)[:-1] if recipe.chat_template else unformatted(asked)


def with_saved_adapter(model: Any, folder: Path) -> Any:
    import peft

    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / name).is_file():  # peft would go looking for it on the hub.
            raise InputError(Message("recipes.adapter_lacks", folder=folder.name, file=name))
    try:
        return peft.PeftModel.from_pretrained(model, folder, torch_device=str(model.device))
    except Exception as error:
        raise InputError(Message("recipes.adapter_misfit", cause=in_brief(error))) from None


def _left_padded(
    rows: list[list[int]], pad_id: int, device: torch.device
) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row) for row in rows]
    masks = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, True, pad_id, "left").to(device),
        "attention_mask": pad_sequence(masks, True, 0, "left").to(device),
    }
