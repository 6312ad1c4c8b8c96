"""Requests as people write them."""

import pytest
from pydantic import ValidationError

from gardu import InputError
from gardu.planner import hardware, hub, plans, quantities, subjects
from gardu.planner.request import PlanRequest
from gardu.spec.fields import first_problem
from tests.support.midtrans import serving

QWEN = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_hidden_layers": 24,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "vocab_size": 151936,
}


@pytest.mark.parametrize(
    ("text", "count"),
    {
        "7B": 7 * 10**9,
        "7b": 7 * 10**9,
        "7e9": 7 * 10**9,
        "7E+09": 7 * 10**9,
        "1,5e9": 15 * 10**8,
        "15T": 15 * 10**12,
        "70M": 70 * 10**6,
        "1,5M": 1_500_000,
        "1.34B": 134 * 10**7,
        "2 miliar": 2 * 10**9,
        "500 jt": 5 * 10**8,
        "2B tokens": 2 * 10**9,
        "2.000.000": 2 * 10**6,
        "2,000,000": 2 * 10**6,
        "2\xa0000\xa0000": 2 * 10**6,
        "2000000000.0": 2 * 10**9,
    }.items(),
)
def test_counts(text, count):
    assert quantities.parse_count(text) == count


@pytest.mark.parametrize(("tokens", "said"), [("70M", "70 million"), ("1,5M", "1.5 million")])
def test_m_is_said_back(plan, tokens, said):
    answer = plan(tokens=tokens, gpus=8)
    assert f"{said} tokens (" in answer.understood
    assert any("For miliar, write B" in note for note in answer.notes)
    assert not any("miliar" in note for note in plan(tokens="70 juta", gpus=8).notes)


@pytest.mark.parametrize(
    ("typed", "name", "source"),
    [
        ("Llama 3.1 70B", "llama-3.1-70b", "meta-llama/Llama-3.1-70B"),
        ("llama3-8b-instruct", "llama-3.1-8b", "meta-llama/Llama-3.1-8B-Instruct"),
        ("llama-3.3-70b", "llama-3.1-70b", "meta-llama/Llama-3.3-70B-Instruct"),
        ("qwen3-30b-a3b", "qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B"),
        ("mixtral-8x7b", "mixtral-8x7b", "mistralai/Mixtral-8x7B-v0.1"),
        (
            "https://huggingface.co/Qwen/Qwen2.5-7B-Instruct",
            "qwen2.5-7b",
            "Qwen/Qwen2.5-7B-Instruct",
        ),
    ],
)
def test_known_models(typed, name, source):
    subject = subjects.resolve(typed)
    assert (subject.name, subject.source) == (name, source)


def test_gpu_names():
    typed = "NVIDIA H100 SXM5", "A100 80GB", "a100_40gb", "DGX Spark", "RTX 4090"
    names = "h100", "a100-80gb", "a100-40gb", "gb10", "rtx-4090"
    assert tuple(map(hardware.gpu_name, typed)) == names


def test_a_hub_id_is_looked_up():
    def answer(_, path, headers, __):
        is_allowed = headers["Authorization"] == "Bearer hf_x"
        return (200, QWEN) if is_allowed and path == "/lab/kecil/resolve/main/config.json" else 401

    with serving(answer) as url:
        subject = subjects.resolve("lab/kecil", lambda name: hub.fetch_config(name, url, "hf_x"))
        with pytest.raises(InputError, match=r"model: .*gated or private"):
            subjects.resolve("lab/kecil", lambda name: hub.fetch_config(name, url))
    assert (subject.source, subject.shape.parameters) == ("lab/kecil", 494_032_768)
    with pytest.raises(InputError, match="does not answer"):
        hub.fetch_config("lab/kecil", url)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"model": None}, "model: is required"),
        ({"model": "lama-3.1-70b"}, "did you mean 'llama-3.1-70b'"),
        ({"model": "7"}, "model: a size must be from 10M"),
        ({"model": "/etc/config.json"}, "model: there is no such file"),
        ({"model": ["a"]}, "model: must be a name"),
        ({"model": {"layers": 2}}, "model.hidden: is required"),
        ({"model": QWEN | {"hidden_size": "wide"}}, "model.hidden_size: must be a whole number"),
        ({"model": {"model_type": "resnet"}}, "model: has no 'num_hidden_layers'"),
        ({"model": QWEN | {"is_encoder_decoder": True}}, "knows only decoders"),
        ({"tokens": "1.500M"}, "tokens: '1.500m' is ambiguous"),
        ({"tokens": "1,5"}, "lack a unit"),
        ({"tokens": "-2e9"}, "is not a count"),
        ({"tokens": "1e99"}, "tokens: must be less than"),
        ({"token": 5}, "did you mean 'tokens'"),
        ({"gpu_type": "h1000"}, "did you mean 'h100'"),
        ({"gpus": 10**6}, "gpus: must be less than"),
        ({"layout": {"dp": 10**9}}, "layout: takes 1,000,000,000 GPUs"),
        ({"gpus": 8, "layout": {"dp": 3}}, "3 × 1 × 1 = 3, but gpus is 8"),
        ({"layout": {"tp": 3}}, "layout.tp: 3 must divide"),
        ({"layout": {"pp": 33}}, "layout.pp: 33 stages"),
        ({"global_batch": 10, "layout": {"dp": 4}}, "global_batch: is 10"),
        ({"global_batch": 1, "gpus": 7}, "gpus: 7 cannot share"),
        ({"method": "lora"}, "method: applies only to task: finetune"),
        ({"task": "serve", "tokens": 5}, "tokens: applies only to training"),
        ({"precision": "int4"}, "use method: qlora"),
        ({"precision": "fp8", "gpu_type": "a100"}, "cannot train in FP8"),
        ({"deadline": "2d"}, "tokens: is required with 'deadline'"),
        ({"tokens": 1, "budget_idr": "5jt", "gpu_type": "l4"}, "is required with a budget"),
    ],
)
def test_a_bad_request_names_its_cause(asked, cause):
    with pytest.raises((InputError, ValidationError)) as raised:
        plans.plan(PlanRequest.model_validate({"model": "llama-3.1-8b"} | asked))
    error = raised.value
    assert cause in str(first_problem(error) if isinstance(error, ValidationError) else error)
