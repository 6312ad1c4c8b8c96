"""`gardu plan`, with no server."""

import json

import pytest

from tests.sdk.planner.test_requests import QWEN
from tests.support.processes import free_port, gardu

CONTRACT = {
    "model": {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336}
    | {"vocab": 128256, "tied_embeddings": False, "gated_mlp": True},
    "task": "pretrain",
    "seq_len": 4096,
    "gpu_type": "h100",
    "gpus": 64,
    "gpus_per_node": 8,
    "layout": {"dp": 8, "tp": 4, "pp": 2, "zero_stage": 1, "micro_batch": 2, "grad_accum": 16}
    | {"activation_checkpointing": False},
}


@pytest.fixture
def run(tmp_path):
    def run(line, code=0, **env):
        done = gardu(*line.split(), cwd=tmp_path, **env)
        assert done.returncode == code, done.stderr
        return done

    return run


def test_a_plan_becomes_a_job_and_never_replaces_a_typed_one(run, tmp_path):
    line = "plan --model llama-3.1-70b --task finetune --tokens 2e9 --out job.yaml"
    done = run(line, PYTHONPROFILEIMPORTTIME=1)
    assert "16 × h200 on 2 nodes" in done.stdout
    assert "with PPN" in done.stdout
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert imported & {"typer", "torch", "sqlalchemy", "numpy"} == {"typer"}
    run(f"{line} --deadline 20h")
    spec = json.loads(run("run job.yaml --dry-run --json").stdout)
    assert (spec["nodes"], spec["recipe"]["model"]) == (4, "meta-llama/Llama-3.1-70B")
    assert "no option is what you asked for" in run(f"{line} --gpus 1", 2).stderr
    (tmp_path / "job.yaml").write_text("command: mine")
    assert "is not from gardu plan" in run(line, 2).stderr
    assert (tmp_path / "job.yaml").read_text() == "command: mine"


def test_a_file_of_requests(run, tmp_path):
    (folder := tmp_path / "kecil").mkdir()
    (folder / "config.json").write_text(json.dumps(QWEN))
    requests = [CONTRACT, {"model": "kecil/config.json", "task": "finetune", "gpus": 1}]
    (tmp_path / "asked.json").write_text(f"// Dua\r\n{json.dumps(requests)}", "utf-16")
    away = {"GARDU_URL": f"http://127.0.0.1:{free_port()}", "GARDU_API_KEY": "key"}
    done = run("plan --request asked.json --json", **away)
    assert done.stderr.count("without the platform's prices") == 1
    judged, searched = json.loads(done.stdout)
    [option] = judged["options"]
    assert (option["layout"], option["fits"]) == (CONTRACT["layout"], True)
    assert searched["options"][0]["spec"]["recipe"]["model"] == "./kecil"
    (tmp_path / "asked.yaml").write_text("- model: 7B\n  gpus: 8\n- model: 7B\n  gpus: x\n")
    assert "request 2: gpus: must be a whole" in run("plan --request asked.yaml", 2).stderr


def test_serving_and_buying_are_printed(run):
    served = run("plan --model qwen3-32b --task serve --layout tp=2 --context 32k --out chat.yaml")
    assert "a million output tokens" in served.stdout
    assert json.loads(run("deploy chat.yaml --dry-run --json").stdout)["max_model_len"] == 32768
    many = "plan --model qwen3-4b --task serve --gpus 1024 --layout dp=1024 --out chat.yaml"
    assert "was not written: min_replicas" in run(many, 2).stderr
    shown = " ".join(run("buy-or-rent --utilisation 20% --set pue=1,3").stdout.split())
    assert "cheaper to rent" in shown
    assert "pue 1.3 given" in shown
