"""Real engines and models, through the platform and OpenAI's own client."""

import json
import subprocess
import sys
from functools import partial

import openai
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support.endpoints import await_replicas, openai_client, text_of
from tests.support.model_jobs import finish, json_lines, require_hub
from tests.support.processes import ROOT, clean_env, eventually, gardu
from tests.support.stacks import Embedded

pytestmark = pytest.mark.timeout(1200)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = [{"role": "user", "content": "What is the capital of Indonesia?"}]


@pytest.fixture
def client(embedded):
    yield (client := embedded.customer())
    for model in client.endpoints.shared_models():
        embedded.admin.withdraw_model(model.name)
    for endpoint in list(client.endpoints.list()):
        client.endpoints.delete(endpoint.name)
    eventually(lambda: client.wallet().held_idr == 0, "the end of the bill")


def greedy(folder, messages, tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**asked, max_new_tokens=tokens, do_sample=False)
    read = asked["input_ids"].shape[1]
    return tokenizer.decode(made[0, read:], skip_special_tokens=True), read, made.shape[1] - read


def test_a_hub_model_answers_and_its_tokens_are_billed(cold_nodes):
    """Only here does a node fetch the model into its own cache, and load it offline."""
    require_hub(SMOL)
    client, buyer = cold_nodes.customer(), cold_nodes.customer()
    made = gardu("deploy", SMOL, GARDU_URL=cold_nodes.url, GARDU_API_KEY=client.key)
    assert made.returncode == 0, made.stderr
    endpoint = client.endpoints.get("smollm2-135m-instruct")
    cold_nodes.admin.publish_model("smol", endpoint.id, 1000, 4000)
    api = openai_client(cold_nodes.url, buyer.key)
    asked = {"model": "smol", "messages": CAPITAL, "max_tokens": 12, "temperature": 0}
    text, read, written = greedy(SMOL, CAPITAL, 12)
    answer = api.chat.completions.create(**asked)
    assert (answer.choices[0].message.content, answer.model) == (text, "smol")
    assert text == text_of(api.chat.completions.create(**asked, stream=True))
    completion = api.completions.create(
        model="smol", prompt="1, 2, 3,", max_tokens=4, temperature=0
    )
    assert completion.choices[0].text.startswith(" 4")

    def billed(requests):
        rows = list(buyer.endpoints.token_usage())
        totals = sum(r.input_tokens for r in rows), sum(r.output_tokens for r in rows)
        return sum(row.requests for row in rows) == requests and totals

    whole = (2 * read + completion.usage.prompt_tokens, 2 * written + 4)
    assert eventually(lambda: billed(3)) == whole
    endless = asked | {"max_tokens": 2000, "logit_bias": {"2": -100}}
    with api.chat.completions.create(**endless, stream=True) as chunks:
        text_of(next(chunks) for _ in range(6))
    totals = eventually(lambda: billed(4))
    assert totals[0] - whole[0] == read
    assert 5 <= totals[1] - whole[1] < 2000
    with pytest.raises(openai.BadRequestError, match="8192"):
        api.completions.create(model="smol", prompt="secret " * 9000)
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/embeddings"):
        api.embeddings.create(model="smol", input="a")
    log = "".join(client.logs(endpoint.newest_job_id))
    assert ("Indonesia" in log, "secret" in log) == (False, False)


def answer_loss(model, tokenizer, row):
    asked = [{"role": "user", "content": row["prompt"]}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(row["completion"])
    labels = torch.tensor([[-100] * len(prompt) + answer])
    with torch.no_grad():
        return float(model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss)


def assert_tuning_has_helped(output, row):
    figures = json.loads((output / "metrics.json").read_text())
    assert figures["held_out_loss_after"] < 0.7 * figures["held_out_loss_before"]
    tokenizer = AutoTokenizer.from_pretrained(output / "adapter")
    adapted = AutoPeftModelForCausalLM.from_pretrained(output / "adapter", dtype=torch.float32)
    loss = answer_loss(adapted, tokenizer, row)
    with adapted.disable_adapter():
        assert loss < 0.7 * answer_loss(adapted, tokenizer, row)
    merged = AutoModelForCausalLM.from_pretrained(output / "model", dtype=torch.float32)
    assert answer_loss(merged, tokenizer, row) == pytest.approx(loss, abs=0.05)


def test_the_example_tunes_deploys_and_chats(embedded, client, tmp_path):
    require_hub(SMOL)
    row = json_lines(ROOT / "examples/finetune/parcels.jsonl")[0]
    question = row["prompt"]
    script = [sys.executable, ROOT / "examples/serve/tune_deploy_chat.py", question]
    env = clean_env(GARDU_URL=embedded.url, GARDU_API_KEY=client.key)
    done = subprocess.run(script, env=env, capture_output=True, text=True, timeout=1100)
    assert done.returncode == 0, done.stderr
    client.download(next(job for job in client.jobs() if job.kind == "training").id, tmp_path)
    assert_tuning_has_helped(tmp_path, row)
    asked = [{"role": "user", "content": question}]
    assert (
        done.stdout[:-1] == greedy(tmp_path / "model", asked, 24)[0] != greedy(SMOL, asked, 24)[0]
    )


def test_an_adapter_alone_is_served_on_its_base_in_a_sandbox(tmp_path):
    tuning = {"name": "finetune", "model": "debug", "steps": 30, "learning_rate": "1e-2"}
    asked = [{"role": "user", "content": "3 + 4?"}]
    with Embedded(tmp_path, nodes=1, runtime="sandbox") as stack:
        client = stack.customer()
        tuned = finish(client, tmp_path / "tuned", tuning, nodes=1)
        client.endpoints.create({"name": "sums", "model": tuned.job.id})
        await_replicas(client, "sums", 1)
        answer = openai_client(stack.url, client.key).chat.completions.create(
            model="sums", messages=asked, max_tokens=5, temperature=0
        )
        assert answer.choices[0].message.content == "It is"
        stack.assert_sound()


def test_the_cpu_engine_honours_or_refuses_each_parameter(embedded, client):
    spec = {"name": "tiny", "model": "debug", "max_model_len": 200}
    endpoint = client.endpoints.create(spec)
    embedded.admin.publish_model("tiny", endpoint.id, 1000, 4000)
    buyer = embedded.customer()
    api = openai_client(embedded.url, buyer.key)
    chat = partial(api.chat.completions.create, model="tiny", messages=CAPITAL, max_tokens=40)
    complete = partial(api.completions.create, model="tiny", prompt=["a"], max_tokens=40)
    for stream in (False, True):
        for name, value in {"n": 2, "tool_choice": "required", "made_up": 1}.items():
            with pytest.raises(openai.BadRequestError, match=f"'{name}'") as refusal:
                chat(stream=stream, extra_body={name: value})
            assert refusal.value.param == name
    assert list(buyer.endpoints.token_usage()) == []

    # Each byte is a token, and these make the answer a row of a, b and c.
    letters = {"logit_bias": dict.fromkeys(("65", "66", "67"), 100), "temperature": 2, "seed": 1}
    whole = chat(**letters, n=1, response_format={"type": "text"}).choices[0].message.content
    assert ({*whole}, len(whole)) == ({*"abc"}, 40)
    assert whole != chat(**letters | {"seed": 2}).choices[0].message.content
    stop = whole[6:11]
    cut = chat(**letters, stop=stop, max_tokens=100)
    assert cut.choices[0].message.content == whole.partition(stop)[0]
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens >= 5) == ("stop", True)
    assert text_of(chat(**letters, stop=["z", stop], stream=True)) == whole.partition(stop)[0]
    unmet = chat(**letters, stop=whole[-3:] + "z").choices[0]
    assert (unmet.message.content, unmet.finish_reason) == (whole, "length")

    whole = complete(**letters).choices[0].text
    assert ({*whole}, len(whole)) == ({*"abc"}, 40)
    stop = whole[6:11]
    pieces = [chunk.choices[0].text for chunk in complete(**letters, stop=stop, stream=True)]
    assert "".join(pieces) == complete(**letters, stop=stop).choices[0].text
    assert "".join(pieces) == whole.partition(stop)[0]
    full = complete(**letters, prompt="a" * 195)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (200, "length")

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    bare = {"role": "assistant", "tool_calls": [call]}
    with_text = bare | {"content": "Wait.", "name": "Ani", "reasoning_content": "Hm"}
    counts = [chat(messages=[*CAPITAL, turn]).usage.prompt_tokens for turn in (bare, with_text)]
    assert counts[1] - counts[0] == len("[Ani] <think>Hm</think>Wait.")


def test_embeddings_are_the_models_own(embedded, client):
    require_hub(model := "sentence-transformers/all-MiniLM-L6-v2")
    spec = {"name": "mini", "model": model, "task": "embed", "min_replicas": 0}
    client.endpoints.create(spec)
    api, texts = openai_client(embedded.url, client.key), ["Kopi susu", "A much longer text, this."]
    answer = api.embeddings.create(model="mini", input=texts)
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    for text, found in zip(texts, answer.data, strict=True):
        mean = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert found.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)
    assert answer.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in texts)
    with pytest.raises(openai.BadRequestError, match=r"'input\[1\]' has more than the 256 tokens"):
        api.embeddings.create(model="mini", input=["a", "a " * 300])


def test_an_unknown_model_stops_the_endpoint_and_costs_nothing(embedded, client):
    require_hub(SMOL)
    made = gardu("deploy", "gardu-tests/absent", GARDU_URL=embedded.url, GARDU_API_KEY=client.key)
    assert (made.returncode, "no model 'gardu-tests/absent'" in made.stderr) == (1, True)
    assert client.endpoints.get("absent").cost_idr == 0
    with pytest.raises(openai.InternalServerError, match="gardu-tests/absent"):
        openai_client(embedded.url, client.key).completions.create(model="absent", prompt="a")


@pytest.mark.gpu
@pytest.mark.timeout(2400)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
def test_vllm_serves_on_a_gpu(tmp_path):
    with Embedded(tmp_path, nodes=1, slots=None) as stack:
        client = stack.customer()
        client.endpoints.create({"name": "smol", "model": SMOL})
        assert (client.endpoints.wait("smol").state, client.endpoints.get("smol").engine) == (
            "ready",
            "vllm",
        )
        asked = {"model": "smol", "messages": CAPITAL, "max_tokens": 12, "temperature": 0}
        chunks = openai_client(stack.url, client.key).chat.completions.create(**asked, stream=True)
        assert "Indonesia" in text_of(chunks)
