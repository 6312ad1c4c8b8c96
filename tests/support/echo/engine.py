"""A stand-in engine with no model. It answers with so many numbered words, each one token.

A request steers it: `max_tokens`, `pause` (seconds before each word), `status`, `until`, a file
that must exist before the word numbered `held`, and `arrivals`, a file that each request adds to.
The prompt "count" gives its own totals.
"""

import asyncio
import json
import os
from collections import Counter

from aiohttp import web

totals = Counter()
IDENTITY = {"id": os.environ.get("GARDU_JOB_ID"), "system_fingerprint": os.environ.get("VERSION")}


async def words(asked):
    for number in range(asked.get("max_tokens", 3)):
        while number == asked.get("held") and not os.path.exists(asked["until"]):
            await asyncio.sleep(0.02)
        if "pause" in asked:
            await asyncio.sleep(asked["pause"])
        yield f"{number} "


async def chat(request):
    asked = await request.json()
    prompt = asked["messages"][-1]["content"]
    if prompt == "count":
        return web.json_response({"totals": totals, **IDENTITY})
    if "status" in asked:
        return web.json_response({"detail": "as asked"}, status=asked["status"])
    usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": asked.get("max_tokens", 3)}
    usage["total_tokens"] = sum(usage.values())
    totals["begun"] += 1
    if "arrivals" in asked:
        with open(asked["arrivals"], "a") as arrivals:
            arrivals.write(f"{IDENTITY['id']}\n")
    try:
        answer = await (stream if asked.get("stream") else whole)(request, asked, usage)
    except (asyncio.CancelledError, ConnectionError):
        totals["cancelled"] += 1
        raise
    totals.update(usage)
    return answer


async def whole(request, asked, usage):
    message = {"role": "assistant", "content": "".join([word async for word in words(asked)])}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    body = {"object": "chat.completion", "created": 1, "model": "echo", "choices": choices}
    return web.json_response(body | IDENTITY | {"usage": usage})


async def stream(request, asked, usage):
    async def send(delta, finish_reason=None, **more):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        event = {"object": "chat.completion.chunk", "model": "echo", "choices": choices}
        await response.write(f"data: {json.dumps(event | IDENTITY | more)}\r\n\r\n".encode())

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await send({"role": "assistant"})
    async for word in words(asked):
        await send({"content": word})
    await send({}, "stop")
    await send({}, choices=[], usage=usage)
    await response.write(b"data: [DONE]\n\n")
    return response


async def health(request):
    return web.Response()


app = web.Application()
app.add_routes([web.post("/v1/chat/completions", chat), web.get("/health", health)])
where = {"host": "127.0.0.1", "port": int(os.environ["PORT"]), "backlog": 2048}
print("pid", os.getpid(), "port", where["port"])
web.run_app(app, **where, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
