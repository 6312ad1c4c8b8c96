"""Real endpoints, on the stand-in engine or another."""

import re

import openai

from tests.support.processes import ROOT, eventually

ECHO = ROOT / "tests/support/echo"
HELLO = [{"role": "user", "content": "three short words"}]


def echo_spec(client, **more):
    spec = {"name": "echo", "command": "exec python engine.py", "code": client.upload_code(ECHO).id}
    return spec | more


def deploy_echo(client, **more):
    endpoint = client.endpoints.create(echo_spec(client, **more))
    return await_replicas(client, endpoint.name, endpoint.min_replicas)


def await_replicas(client, name, count):
    """Until it has just so many, all ready and current."""

    def settled():
        found = client.endpoints.get(name)
        assert found.state != "stopped", found.reason
        states = [(replica.state, replica.is_current) for replica in found.replicas]
        return found if states == [("ready", True)] * count else None

    return eventually(settled, f"{count} replicas of {name}")


def engine_of(client, job_id):
    """The stand-in's process and port."""
    found = eventually(lambda: re.findall(r"pid (\d+) port (\d+)", "".join(client.logs(job_id))))
    return tuple(map(int, found[-1]))


def openai_client(url, key, **options):
    return openai.OpenAI(base_url=f"{url}/openai/v1", api_key=key, **{"max_retries": 0} | options)


def chat(api, model="echo", *, stream=False, **steering):
    return api.chat.completions.create(
        model=model, messages=HELLO, stream=stream, extra_body=steering
    )


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def engine_totals(api, model="echo"):
    asked = [{"role": "user", "content": "count"}]
    return api.chat.completions.create(model=model, messages=asked).totals
