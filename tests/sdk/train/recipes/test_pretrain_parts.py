"""The parts of the recipe that need no second rank."""

import json
import math
import sys
from functools import partial

import pyarrow
import pytest
import torch
from pyarrow import parquet
from torch import distributed
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gardu import InputError
from gardu.planner import configs
from gardu.planner.work import Work
from gardu.spec.recipes import catalogue
from gardu.spec.recipes.shapes import KNOWN
from gardu.train._recipes import precision, pretrain
from gardu.train._recipes.pretrain import export, parallel
from gardu.train._recipes.pretrain.corpus import Corpus, Shuffled
from gardu.train._recipes.pretrain.grid import Grid, TensorGroup
from gardu.train._recipes.pretrain.loop import train
from gardu.train._recipes.pretrain.model import Block
from gardu.train._recipes.pretrain.tokenizers import ByteTokenizer
from gardu.train._recipes.ranks import Ranks
from gardu.train._recipes.speed import peak_tflops_of

ALONE = Ranks(0, 1, 0, torch.device("cpu"))
DOCUMENTS = ["Kopi di café itu enak.", "Harga naik – lagi."]


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _inside_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GARDU_OUTPUT_DIR", str(tmp_path))


def recipe_of(**options):
    return catalogue.read({"name": "pretrain", "seq_len": 8, **options}).fitted(1, 1)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a job of this name, and returns what it reported of each step."""

    def run(job, resume_from=None, **options):
        monkeypatch.setenv("GARDU_CHECKPOINT_DIR", str(tmp_path / job))
        monkeypatch.setenv("GARDU_PROGRESS_FILE", str(progress := tmp_path / f"{job}.jsonl"))
        monkeypatch.setenv("GARDU_RESUME_DIR", str(tmp_path / resume_from) if resume_from else "")
        pretrain.prepare(recipe := recipe_of(**options))
        train(recipe, ALONE)
        return [e for e in map(json.loads, progress.read_text().splitlines()) if "step" in e]

    return run


@pytest.mark.parametrize(
    "model",
    [
        "debug",
        "debug-qwen",
        "debug-moe",
        {"like": "debug", "style": "qwen2", "rope_theta": 100, "norm_eps": 0.01},
        {"like": "debug-qwen", "experts": 5, "experts_per_token": 3},
    ],
    ids=["llama", "qwen3", "mixtral", "qwen2", "qwen3-moe"],
)
def test_transformers_gives_the_same_logits_from_the_export(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", 300_000)
    recipe = recipe_of(model=model)
    grid = Grid(recipe.layout, ALONE)
    own = parallel.build(recipe, grid)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in own.parameters():  # As after training: no norm is 1, and no bias 0.
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    export.export(own, grid, 32, None, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = torch.randint(512, (2, 32), generator=generator)
    torch.testing.assert_close(theirs(tokens).logits, own(tokens), rtol=0, atol=2e-5)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2


@pytest.mark.parametrize("name", ["llama-3.2-1b", "qwen2.5-7b", "qwen3-30b-a3b", "mixtral-8x7b"])
def test_parameters_are_counted_as_transformers_counts_them(name):
    config = export.config_of(KNOWN[name], 4096, torch.bfloat16)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    assert model.num_parameters() == KNOWN[name].parameters


def test_the_balancing_loss_spreads_tokens_over_the_experts():
    recipe = recipe_of(model="debug-moe", balance_weight=1)
    experts = parallel.build(recipe, Grid(recipe.layout, ALONE)).layers["0"].mlp
    states = 2 + torch.randn(4, 64, 64, generator=torch.Generator().manual_seed(0))

    def busiest_share():
        return (states @ experts.router.T).topk(2).indices.flatten().bincount().max() / 512

    assert busiest_share() > 0.35
    optimizer = torch.optim.SGD([experts.router], lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        (0 * experts(states).sum()).backward()
        optimizer.step()
    assert busiest_share() < 0.28


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_bf16_follows_fp32(run, monkeypatch, zero_stage):
    options = {"model": "debug-moe", "steps": 3, "layout": {"zero_stage": zero_stage}}
    exact = [entry["loss"] for entry in run("fp32", **options)]
    monkeypatch.setattr(Ranks, "dtype", torch.bfloat16)
    rounded = [entry["loss"] for entry in run("bf16", **options)]
    assert rounded == pytest.approx(exact, abs=0.02)
    assert rounded != pytest.approx(exact, abs=1e-5)


def test_the_rate_warms_up_stays_level_and_decays_to_a_tenth(run):
    steps = run("job", steps=5, learning_rate=0.01, warmup_steps=2, decay_steps=2)
    rates = [entry["learning_rate"] for entry in steps]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.0055, 0.001])


def test_a_job_that_diverges_stops_before_it_saves(run, tmp_path):
    with pytest.raises(InputError, match="diverged at step 2"):
        run("job", weight_decay=1e38, learning_rate=1, checkpoint_every_steps=2)
    assert not list(tmp_path.glob("job/*/checkpoint-*"))
    last = json.loads((tmp_path / "job.jsonl").read_text().splitlines()[-1])
    assert (last["step"], math.isfinite(last["loss"] + last["grad_norm"])) == (2, False)


def test_a_model_that_its_last_step_ruins_is_not_output(run, tmp_path):
    with pytest.raises(InputError, match="some weights are not finite"):
        run("job", weight_decay=1e60, steps=1)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_later_job_must_have_the_same_model_and_starts_new_data_at_its_top(run, tmp_path, capsys):
    run("first", steps=2)
    with pytest.raises(InputError, match="has layers 4, and this one 2"):
        run("shallow", "first", model={"like": "debug", "layers": 2})
    with pytest.raises(InputError, match="already at step 2"):
        run("short", "first", steps=1)
    assert run("export", "first", steps=2) == []
    (tmp_path / "new.txt").write_text("\n".join(DOCUMENTS))
    assert [entry["step"] for entry in run("more", "export", steps=3, data="new.txt")] == [3]
    assert "resumed after step 2, at sequence 0 " in capsys.readouterr().out


def test_fp8_is_refused_without_its_package_or_its_hardware(monkeypatch):
    with pytest.raises(InputError, match="this job has no GPU"):
        train(recipe_of(fp8=True), ALONE)
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(InputError, match="fp8: needs the package torchao"):
        pretrain.prepare(recipe_of(fp8=True))


def test_emulated_fp8_rounds_and_trains_alike(run, monkeypatch):
    from torchao import float8

    exact = [entry["loss"] for entry in run("exact", steps=3)]
    monkeypatch.setattr(precision, "require_fp8", lambda device: None)
    monkeypatch.setattr(
        float8, "Float8LinearConfig", partial(float8.Float8LinearConfig, emulate=True)
    )
    rounded = [entry["loss"] for entry in run("rounded", steps=3, fp8=True)]
    assert exact != rounded == pytest.approx(exact, abs=0.05)


def test_a_peak_is_known_only_for_the_gpu_that_has_it():
    peaks = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA H100 NVL": None}
    peaks |= {"NVIDIA L4": 121, "NVIDIA L40": None, "NVIDIA A100-SXM4-40GB": 312}
    assert {name: peak_tflops_of(name) for name in peaks} == peaks


def tokens_of(data, **options):
    pretrain.prepare(recipe_of(data=data, **options))
    return Corpus.prepared().tokens().tolist()


def test_every_form_of_the_same_documents_gives_the_same_tokens(tmp_path):
    lines = [json.dumps({"Isi": text}) for text in DOCUMENTS]
    (tmp_path / "a.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    rows = ["no;Isi", f"1;{DOCUMENTS[0]}", "", "2;", f"3;{DOCUMENTS[1]}"]
    (tmp_path / "a.csv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    (tmp_path / "folder/inner").mkdir(parents=True)
    for name, line in ("a.jsonl", 0), ("inner/b.jsonl", 1), ("._a.jsonl", 0), ("README.md", 0):
        (tmp_path / "folder" / name).write_text(lines[line])
    expected = [token for text in DOCUMENTS for token in (*text.encode(), 256)]
    for data in "a.jsonl", "a.csv", "folder":
        assert tokens_of(data, text_field="Isi") == expected


def test_parquet_files_in_a_folder_are_read(tmp_path):
    (tmp_path / "folder").mkdir()
    parquet.write_table(pyarrow.table({"text": DOCUMENTS}), tmp_path / "folder/train-0.parquet")
    assert tokens_of("folder") == [t for text in DOCUMENTS for t in (*text.encode(), 256)]


def test_a_text_keeps_its_paragraphs(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\r\nOne\r\ntwo\r\n\r\n  three\r\n\r\n")
    assert tokens_of("a.txt") == [*b"One\ntwo\n\n  three\n", 256]


def test_no_part_of_a_folders_data_is_left_out(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for name in ("a.txt", "dataset_info.json", "b.jsonl.gz"):
        (folder / name).write_text(DOCUMENTS[0])
    with pytest.raises(InputError, match=r"'folder/b\.jsonl\.gz' would be left out"):
        tokens_of("folder")
    (folder / "b.jsonl.gz").unlink()
    assert tokens_of("folder") == tokens_of("folder/a.txt")


def test_a_long_text_file_is_one_document_and_each_epoch_reads_it_in_a_new_order(tmp_path):
    text = "".join(f"{number:07}\n" for number in range(10_000))
    (tmp_path / "a.txt").write_text(text)
    assert tokens_of("a.txt") == [*text.encode(), 256]
    data = Shuffled(Corpus.prepared(), 8, seed=0)
    read = [int(bytes(data.sequence(number)[:7].tolist())) for number in range(20_000)]
    assert sorted(read[:10_000]) == sorted(read[10_000:]) == list(range(10_000))
    assert read[:10_000] != read[10_000:]


def test_a_tokenizer_of_the_customers_reads_the_data_and_must_fit_the_vocabulary(tmp_path):
    (folder := tmp_path / "own").mkdir()
    ByteTokenizer().save(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["Kopi"])
    tokenizer.save_pretrained(folder)
    (tmp_path / "a.txt").write_text(DOCUMENTS[0])
    assert tokens_of("a.txt", tokenizer="./own") == [257, *f"{DOCUMENTS[0][4:]}\n".encode(), 256]
    with pytest.raises(InputError, match="has 258 tokens, but the model's vocab is 257"):
        tokens_of("a.txt", tokenizer="./own", model={"like": "debug", "vocab": 257})


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('{"text": "abc"}', {}, "has 4 tokens, and one sequence needs"),
        ('{"text": "abc"}\n{"text": null}', {}, "line 2: 'text' must be text, not null"),
        ("", {"data": "absent.txt"}, "no 'absent.txt'"),
        ("", {"data": "empty"}, "'empty' holds no"),
        ("", {"tokenizer": "./empty"}, "'./empty' holds no tokenizer that loads"),
    ],
)
def test_data_that_cannot_train_is_refused(tmp_path, content, options, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        tokens_of(**{"data": "a.jsonl"} | options)


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3_moe",
        "gemma2",
        "phi3",
        "gpt2",
        "falcon",
        "mpt",
    ],
)
def test_the_planner_counts_a_configs_parameters_as_transformers_does(family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    shape, _ = configs.shape_of(json.loads(config.to_json_string()))
    assert shape.parameters == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize("name", ["llama-3.2-1b", "qwen2.5-0.5b"])
def test_the_planner_counts_what_a_block_keeps_for_the_backward_pass(name):
    shape, tokens, kept = KNOWN[name], 32, {}
    block = Block(shape, TensorGroup(None), 0, recomputes=False).bfloat16()
    weights = {weight.data_ptr() for weight in block.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    states = torch.zeros(1, tokens, shape.hidden, dtype=torch.bfloat16, requires_grad=True)
    angles = torch.zeros(tokens, 1, shape.head_width // 2, dtype=torch.bfloat16)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        block(states, angles, angles)
    # A CPU has no fused norm, and keeps two FP32 tensors in place of each one's BF16 input.
    unfused = 2 * (8 - 2) * shape.hidden
    size = sum(size for address, size in kept.items() if address not in weights) / tokens - unfused
    assert size == pytest.approx(2 * Work(shape, tokens).kept_values(1), rel=0.02)
