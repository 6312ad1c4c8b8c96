"""One end of a link, for tests that are not coroutines."""

import asyncio
import threading
from contextlib import suppress

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from gardu.protocol.streams import Link


class ScriptedLink:
    """An agent's end if it has a handler, and otherwise a customer's."""

    def __init__(self, world, route, token, handler=None, query=""):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._running = None
        world.keep(self)
        url = f"{world.url.replace('http', 'ws')}/v1/{route}/streams{query}"
        self.call(self._dial(url, token, handler))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(180)

    def close(self):
        async def close():
            self.link.close()
            await self._running

        if self._running:
            self.call(close())

    async def _dial(self, url, token, handler):
        headers = {"Authorization": f"Bearer {token}"}
        socket = await connect(url, additional_headers=headers, open_timeout=180, max_size=None)
        self.link = Link(socket.send, socket.recv, handler)

        async def run():
            async with socket:
                with suppress(WebSocketException):
                    await self.link.run()

        self._running = asyncio.create_task(run())
