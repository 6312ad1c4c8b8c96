import json
import math

import torch
from transformers import Trainer, TrainingArguments

from gardu.train.huggingface import ProgressCallback


class Scripted(torch.nn.Module):
    def __init__(self, losses):
        super().__init__()
        self.weight, self.losses = torch.nn.Parameter(torch.zeros(())), iter(losses)

    def forward(self, x):
        return {"loss": 0 * self.weight + next(self.losses)}


def test_each_loss_is_under_its_own_step_and_a_nan_is_not_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("GARDU_PROGRESS_FILE", str(path := tmp_path / "progress.jsonl"))
    arguments = TrainingArguments(
        tmp_path, max_steps=6, logging_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    model = Scripted([8, 6, 4, 2, 1, math.nan])
    Trainer(model, arguments, train_dataset=[{"x": 0}] * 48, callbacks=[ProgressCallback()]).train()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    losses = {(line["step"], str(line["loss"])) for line in lines if "loss" in line}
    assert losses == {(2, "7.0"), (4, "3.0"), (6, "nan")}
    fifth = next(line["last_logged"] for line in lines if line["step"] == 5)
    assert (fifth["step"], fifth["loss"]) == (4, 3)
