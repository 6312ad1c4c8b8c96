"""The gateway beside LiteLLM's proxy, in front of one stand-in engine that answers at once.

Gardu is all of `gardu up` in one process, and the agent. Requests go to a shared model with a key
that has both rates, so each is authenticated, paced and billed. LiteLLM has one worker and checks
its master key. It has no database, so it stores no spend, which flatters it.

Debian's `wrk` makes the load, on the same cores: 32 connections for requests a second, and one for
latency. The three take turns, and each figure is the median of five turns of four seconds.
Then 500 streams are opened, held until all have begun, and finished with 20 words a second each.
"""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import httpx
import psutil

from tests.support.endpoints import HELLO, deploy_echo, engine_of, engine_totals, openai_client
from tests.support.processes import Service, clean_env, free_port, program
from tests.support.stacks import Embedded
from tests.testbeds.cache import CACHE

LITELLM = "1.108.22"
TURNS, SECONDS, STREAMS, WORDS = 5, 4, 500, 100
TARGET_RATIO, TARGET_MS = 3, 3
_SCRIPT = """wrk.method = "POST"
wrk.body = [[%s]]
wrk.headers["Content-Type"] = "application/json"
done = function(summary, latency)
  local e = summary.errors
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        e.status + e.connect + e.read + e.write)
end
"""


def start_litellm(folder, upstream):
    home = CACHE / f"litellm-{LITELLM}"
    if not (home / "bin/litellm").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [home / "bin/pip", "install", "-q", f"litellm[proxy]=={LITELLM}"], check=True
        )
    model = {"model": "openai/echo", "api_base": upstream, "api_key": "none"}
    config = {"model_list": [{"model_name": "sold", "litellm_params": model}]}
    config["general_settings"] = {"master_key": (key := f"sk-{time.time_ns():x}-benchmark-only")}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = [home / "bin/litellm", "--config", folder / "litellm.yaml", "--host", "127.0.0.1"]
    env = clean_env(
        LITELLM_LOCAL_MODEL_COST_MAP=True, LITELLM_LOG="ERROR", LITELLM_MODE="PRODUCTION"
    )
    proxy = Service([*command, "--port", port := free_port()], folder / "litellm.out", env=env)

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health/liveliness").is_success

    proxy.until(is_up, "LiteLLM")
    return proxy, (f"http://127.0.0.1:{port}/v1", key)


def load(script, base_url, key, connections):
    """Requests a second, and the median in milliseconds."""
    options = ["-t1", f"-c{connections}", f"-d{SECONDS}s", f"-HAuthorization: Bearer {key}"]
    command = [program("wrk", "wrk"), *options, f"-s{script}", f"{base_url}/chat/completions"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rate, median_ms, errors = map(float, re.search(r"RESULT(.*)", output)[1].split())
    assert errors == 0, output
    time.sleep(0.5)  # For the requests that it left behind.
    return rate, median_ms


async def hold_streams(base_url, key, gate):
    asked = {"model": "sold", "messages": HELLO, "stream": True, "max_tokens": WORDS}
    asked |= {"held": 1, "until": str(gate), "pause": 0.05}
    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as http:
        opening = (http.post(f"{base_url}/chat/completions", json=asked) for _ in range(STREAMS))
        answers = await asyncio.gather(*opening)
        await asyncio.sleep(10)
        gate.touch()
        began = time.monotonic()
        texts = await asyncio.gather(*(answer.text() for answer in answers))
    words = [f"{number} " for number in range(WORDS)]
    whole = sum(
        re.findall(r'"content":"(.*?)"', text) == words and "[DONE]" in text for text in texts
    )
    return whole, time.monotonic() - began


def main():
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        stack = exits.enter_context(Embedded(folder, nodes=1, rate_limit_per_second=10**6))
        seller, buyer = stack.customer(), stack.customer()
        endpoint = deploy_echo(seller)
        stack.admin.publish_model("sold", endpoint.id, 1000, 4000)
        key = buyer.create_key("load", requests_per_minute=10**7, tokens_per_minute=10**9).api_key
        upstream = f"http://127.0.0.1:{engine_of(seller, endpoint.newest_job_id)[1]}/v1"
        proxy, litellm = start_litellm(folder, upstream)
        exits.callback(proxy.stop)
        ways = {
            "direct": (upstream, "none"),
            "Gardu": (buyer.endpoints.base_url, key),
            "LiteLLM": litellm,
        }
        (script := folder / "load.lua").write_text(
            _SCRIPT % json.dumps({"model": "sold", "messages": HELLO})
        )
        turns = {name: [] for name in ways}
        for _ in range(TURNS):
            for name, way in ways.items():
                turns[name].append((load(script, *way, 32)[0], load(script, *way, 1)[1]))
        found = {
            name: [*map(statistics.median, zip(*own, strict=True))] for name, own in turns.items()
        }
        for name, (rate, median_ms) in found.items():
            print(f"{name}: {rate:.0f} requests/s, median {median_ms:.2f} ms")
        ratio, added_ms = (
            found["Gardu"][0] / found["LiteLLM"][0],
            found["Gardu"][1] - found["direct"][1],
        )
        print(f"{ratio:.1f} times LiteLLM's rate ({'met' if ratio >= TARGET_RATIO else 'MISSED'})")
        print(f"{added_ms:.2f} ms added ({'met' if added_ms <= TARGET_MS else 'MISSED'})")

        def billed():
            time.sleep(2)
            return sum(row.output_tokens for row in buyer.endpoints.token_usage())

        own = openai_client(stack.url, seller.key)
        before = billed(), engine_totals(own)["completion_tokens"]
        whole, seconds = asyncio.run(hold_streams(*ways["Gardu"], folder / "gate"))
        assert before[0] > 0
        assert billed() - before[0] == engine_totals(own)["completion_tokens"] - before[1]
        memory_mb = psutil.Process(stack.services["up"].process.pid).memory_info().rss / 1e6
        verdict = "met" if whole == STREAMS else "MISSED"
        print(
            f"{whole} of {STREAMS} streams whole ({verdict}) in {seconds:.1f} s; {memory_mb:.0f} MB"
        )
        stack.assert_sound()


if __name__ == "__main__":
    main()
