"""Tiny models of each make, against sentence-transformers itself."""

import base64
import json
import shutil
import string
from fnmatch import fnmatch

import numpy
import pytest
import torch
from fastapi.testclient import TestClient
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import BertConfig, BertModel, BertTokenizer

from gardu.errors import InputError
from gardu.spec.recipes.serve import Serve
from gardu.train._recipes import hub
from gardu.train._recipes.batch_infer.embedding import checked_embedder
from gardu.train._recipes.pretrained import Pretrained
from gardu.train._recipes.serve.embeddings import application
from gardu.train._recipes.serve.preparation import as_embedding, check_pooling

TEXTS = ["Kopi SUSU", "a", "teh manis dingin"]
LONG = "es " * 40
PROMPT = {"prompts": {"query": "tanya "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("bert"), string.ascii_letters
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    BertModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def make(bert, tmp_path):
    def save(*modules, **options):
        first = Transformer(str(bert), max_seq_length=24)
        model = SentenceTransformer(modules=[first, *modules], device="cpu", **options)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model"

    return save


@pytest.fixture
def labse(make):
    return make(Pooling(16, "cls"), Dense(16, 8), Normalize())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def embedder_of(folder, **options):
    spec = Serve.model_construct(model="m", revision=None, task="embed", max_model_len=None)
    recipe = as_embedding(spec, folder).model_copy(update=options)
    return checked_embedder(Pretrained(recipe, is_causal=False, folder=folder), recipe)


def assert_same(found, folder, texts, **options):
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, **options)
    numpy.testing.assert_allclose(found, expected, atol=1e-5)


def embedded(folder, texts, **options):
    return [result.fields["embedding"] for result in embedder_of(folder, **options)(texts)]


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("cls", "max")], ids=str)
def test_each_pooling_matches(make, mode):
    folder = make(Pooling(16, mode))
    assert_same(embedded(folder, [*TEXTS, LONG]), folder, [*TEXTS, LONG])


def test_lower_casing_a_default_prompt_and_later_modules_match(make):
    pooling = Pooling(16, "mean", include_prompt=False)
    folder = make(pooling, Dense(16, 8), LayerNorm(8), Dense(8, 4), Normalize(), **PROMPT)
    edit(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=20)
    texts = [*TEXTS, LONG, TEXTS[0].lower()]
    found = embedded(folder, texts)
    assert_same(found, folder, texts)
    assert found[0] == pytest.approx(found[-1], abs=1e-6)
    assert [result.tokens for result in embedder_of(folder)(["a", LONG])] == [8, 20]
    assert_same(embedded(folder, TEXTS, prefix="isi "), folder, TEXTS, prompt="isi ")


def test_a_jobs_options_come_before_the_models(make, bert):
    folder = make(Pooling(16, "cls"))
    found = embedded(folder, TEXTS, pooling="mean", normalize=True)
    assert_same(found, bert, TEXTS, normalize_embeddings=True)
    assert_same(embedded(bert, TEXTS), bert, TEXTS, normalize_embeddings=True)
    assert_same(embedded(bert, TEXTS, normalize=False), bert, TEXTS)
    for length, problem in (2, "no room"), (600, "at most"):
        with pytest.raises(InputError, match=problem):
            embedder_of(folder, max_seq_len=length)


def test_a_download_has_every_module(labse, tmp_path, monkeypatch):
    def download(model, revision, allow_patterns):
        for path in labse.rglob("*.*"):
            name = str(path.relative_to(labse))
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / "commit" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "commit" / name)
        return tmp_path / "commit"

    edit(labse / "config_sentence_transformers.json", **PROMPT)
    monkeypatch.setattr(hub.huggingface_hub, "model_info", lambda *_, **__: None)
    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", download)
    hub.fetch_weights("a/b", folder := hub.fetch_settings("a/b", None))
    assert_same(embedded(folder, TEXTS), labse, TEXTS)


def test_what_cannot_be_honoured_is_refused(labse):
    (labse / "2_Dense/model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot embed"):
        embedder_of(labse)
    with pytest.raises(InputError, match="lacks the weights in 2_Dense"):
        check_pooling(labse, "m")
    edit(labse / "2_Dense/config.json", activation_function="theirs.Swish")
    with pytest.raises(InputError, match=r"theirs\.Swish"):
        embedder_of(labse)
    (labse / "modules.json").write_text('[{"type": "theirs.Transformer", "path": ""}]')
    with pytest.raises(InputError, match=r"theirs\.Transformer"):
        embedder_of(labse)
    edit(labse / "config_sentence_transformers.json", model_type="SparseEncoder")
    with pytest.raises(InputError, match="SparseEncoder"):
        embedder_of(labse)


@pytest.mark.parametrize(
    ("file", "changes", "part"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "the pooling"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "the pooling"),
        ("2_Dense/config.json", {"use_residual": True}, "2_Dense"),
        ("config_sentence_transformers.json", PROMPT, "the default prompt"),
    ],
)
def test_vllm_is_given_only_models_that_it_runs_whole(labse, file, changes, part):
    check_pooling(labse, "m")
    edit(labse / file, **changes)
    with pytest.raises(InputError, match=f"{part}.*engine: transformers"):
        check_pooling(labse, "m")


def test_the_route_honours_or_refuses_each_parameter(labse):
    http = TestClient(application(embedder_of(labse)))

    def ask(**more):
        return http.post("/v1/embeddings", json={"model": "m", "input": TEXTS} | more)

    def vectors(**more):
        return [item["embedding"] for item in ask(**more).json()["data"]]

    assert_same(vectors(user="u", dimensions=None), labse, TEXTS)
    assert ask(input="a").json()["usage"]["prompt_tokens"] == 3
    assert_same(vectors(dimensions=3), labse, TEXTS, truncate_dim=3, normalize_embeddings=True)
    packed = vectors(encoding_format="base64")
    assert_same([numpy.frombuffer(base64.b64decode(one), "<f4") for one in packed], labse, TEXTS)
    for param, asked in [
        ("dimensions", {"dimensions": 9}),
        ("dimensions", {"dimensions": 0}),
        ("encoding_format", {"encoding_format": "int8"}),
        ("input[1]", {"input": ["a", LONG]}),
        ("input[0]", {"input": ""}),
        ("input[0]", {"input": [[5, 6]]}),
        ("input_type", {"input_type": "query"}),
    ]:
        refusal = ask(**asked)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)
