"""What the gateway refuses before any engine sees it. Nothing here opens a URL."""

import json
import socket

import pytest

from gardu.spec.recipes.serve import Serve, media_domains
from gardu.train._recipes.serve import vllm
from gardu_server.serving.gateway import parameters, proxy
from gardu_server.serving.gateway.errors import OpenAiError
from gardu_server.serving.gateway.routing_table import Target
from gardu_server.serving.models import ResolvedSpec
from gardu_server.serving.tokens import Tariff

INLINE = "data:image/png;base64,AAAA"
HELLO = [{"role": "user", "content": "Halo"}]


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"


def refused(asked, engine="vllm", *, is_shared=True, domains=(), route="/v1/chat/completions"):
    """The parameter that is named, if any."""
    tariff = Tariff("m", 1, 1) if is_shared else None
    known = {
        "spec": ResolvedSpec.model_construct(engine=engine),
        "tariff": tariff,
        "media_domains": domains,
    }
    body = json.dumps({"model": "m", "messages": HELLO} | asked).encode()
    try:
        target = Target(**dict.fromkeys(Target._fields) | known)
        parameters.check_for(target, parameters.parse(body, route))
    except OpenAiError as error:
        return error.param if error.status == 400 and error.param in error.message else error
    return None


def showing(part):
    return {"messages": [*HELLO, {"role": "user", "content": ["Look", part]}]}


def parts_with(url):
    for key in ("image_url", "audio_url", "video_url"):
        yield {"type": key, key: {"url": url}}
        yield {key: url}
        yield {"type": "text", "text": "a", "uuid": "u", key: url}
    yield {"type": "input_image", "image_url": url}
    yield {"type": "input_audio", "input_audio": url}
    yield {"type": "input_audio", "input_audio": {"data": url}}
    yield {"type": "file", "file": {"file_url": url}}
    yield {"type": "image", "image": url}
    yield {"type": "image", "path": url}
    yield {"type": "video", "video": [INLINE, url]}


@pytest.mark.parametrize("engine", ["vllm", "transformers", None])
def test_a_shared_model_takes_media_only_inline(engine, url, tmp_path):
    for place in (url, f" {url}", url.upper(), tmp_path.as_uri(), str(tmp_path), "a.png"):
        for part in parts_with(place):
            assert refused(showing(part), engine) == "messages", part
            assert refused(showing(part), engine, is_shared=False) is None
    for part in parts_with(INLINE):
        assert refused(showing(part), engine) is None, part


def test_urls_are_found_wherever_an_engine_reads_them(url):
    conversation = showing({"image_url": url})["messages"]
    for given in (conversation, [conversation]):
        assert refused({"input": given}, route="/v1/embeddings") == "input"
    for name in ("chat_template_kwargs", "mm_processor_kwargs"):
        assert refused({name: {"images": [url]}}) == name
    assert refused(showing({"input_audio": {"data": url, "format": "wav"}})) == "messages"
    assert refused(showing({"input_audio": {"data": "//uQ", "format": "mp3"}})) is None


def test_a_url_that_is_only_text_passes(url):
    schema = {"properties": {"url": {"type": "string"}}, "examples": [{"url": url}]}
    asked = {
        "tools": [{"type": "function", "function": {"name": "get", "parameters": schema}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "metadata": {"page_url": url},
    }
    assert refused(asked | showing({"type": "text", "text": url})) is None


def test_a_shared_model_checks_no_call_against_a_buyers_schema():
    strict = {"tools": [{"type": "function", "function": {"name": "get", "strict": True}}]}
    assert refused(strict, "transformers") == "tools"
    assert refused(strict, "transformers", is_shared=False) is refused(strict, "vllm") is None


def test_one_buyers_uuid_does_not_name_anothers_picture():
    known = {"spec": ResolvedSpec.model_construct(engine="vllm"), "tariff": Tariff("m", 1, 1)}
    target, sent = Target(**dict.fromkeys(Target._fields) | known), set()
    for org_id in ("org_a", "org_b", "org_a"):
        body = proxy._for_engine(showing({"image_url": INLINE, "uuid": "1"}), target, org_id)
        sent.add(body["messages"][1]["content"][1]["uuid"])
    assert sent == {"org_a/1", "org_b/1"}


def test_the_operator_may_allow_domains_and_then_no_redirect_is_followed(url):
    arguments = ["--seed", "1", "--allowed_media_domains", "localhost", "127.0.0.1", "--dtype=half"]
    assert media_domains(arguments) == ["localhost", "127.0.0.1"]
    assert media_domains(["--allowed-media-domains=localhost"]) == ["localhost"]
    assert refused(showing({"image_url": url}), domains=["127.0.0.1"]) is None
    for other in (url, url.replace("//", "//localhost@"), url.replace("//", "//localhost\\@")):
        assert refused(showing({"image_url": other}), domains=["localhost"]) == "messages"
    own = vllm.variables(Serve.model_construct(engine_args=arguments), {"PET_LOCAL_ADDR": "::1"})
    assert own["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] == "0"


@pytest.mark.parametrize("engine", ["vllm", "transformers", None])
def test_token_ids_are_not_embedded(engine):
    where = {"is_shared": False, "route": "/v1/embeddings"}
    for given in ([9906, 1917], [[9906], [1917]], ["a", [1]], [1.0], [["1"]]):
        assert refused({"input": given}, engine, **where) == "input"
    for given in ("1", ["1", "2"]):
        assert refused({"input": given}, engine, **where) is None


@pytest.mark.parametrize(
    ("name", "default", "other"),
    [
        ("best_of", 1, 2),
        ("store", False, True),
        ("functions", [], [{"name": "f"}]),
        ("web_search_options", None, {}),
        ("modalities", ["text"], ["text", "audio"]),
        ("priority", 0, -1),
        ("generation_config", None, "{}"),
    ],
)
def test_what_vllm_would_not_do_is_refused_by_name(name, default, other):
    assert (refused({name: default}), refused({name: other})) == (None, name)
    assert refused({name: other}, engine=None) is None
