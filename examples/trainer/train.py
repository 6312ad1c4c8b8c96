"""The Hugging Face Trainer with Gardu's callbacks. It needs `transformers` and `accelerate`."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from gardu.train import pick_device
from gardu.train.huggingface import CheckpointCallback, ProgressCallback

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
counting = [torch.arange(start, start + 16) % 64 for start in range(64)]

checkpoints = CheckpointCallback()
trainer = Trainer(
    LlamaForCausalLM(config),
    TrainingArguments(
        output_dir=checkpoints.output_dir,
        max_steps=int(os.environ.get("STEPS", "100")),
        learning_rate=1e-2,
        logging_steps=10,
        use_cpu=pick_device().type == "cpu",
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
    callbacks=[checkpoints, ProgressCallback()],
)
print(f"resuming from {checkpoints.last_checkpoint}\n", end="")
trainer.train(resume_from_checkpoint=checkpoints.last_checkpoint)
trainer.save_model(os.environ.get("GARDU_OUTPUT_DIR", "model"))
