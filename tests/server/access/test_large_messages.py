"""The memory that a site's WebSocket messages may take."""

import asyncio

from websockets.frames import Frame, Opcode

from gardu_server.access.sites import websocket


def test_an_organisations_large_messages_wait_for_a_slow_clients_turn_to_end(monkeypatch):
    monkeypatch.setattr(websocket, "_MOST_LARGE_MESSAGES", 1)
    monkeypatch.setattr(websocket, "_LARGE_BYTES", 10)

    async def scenario():
        delivered, has_read = [], asyncio.Event()

        async def never(*_):
            await asyncio.Event().wait()

        async def relay(org_id, text):
            async def send(message):  # As uvicorn's: it waits for the message before this one.
                if text in delivered:
                    await has_read.wait()
                delivered.extend([message["text"]] if "text" in message else [])

            frame = Frame(Opcode.TEXT, text.encode()).serialize(mask=False)
            task = asyncio.create_task(
                websocket.Relay(never, send, org_id).run(frame, never, never)
            )
            await settle()
            return task

        async def settle():
            for _ in range(20):
                await asyncio.sleep(0)

        first = await relay("org_a", "first large one")
        tasks = [
            await relay("org_a", text) for text in ("second large one", "third large one", "tiny")
        ]
        tasks.append(await relay("org_b", "a stranger's large one"))
        assert delivered == ["first large one", "tiny", "a stranger's large one"]
        first.cancel()
        await settle()
        assert delivered[3:] == ["second large one"]
        has_read.set()
        await settle()
        assert delivered[4:] == ["third large one"]
        for task in tasks:
            task.cancel()

    asyncio.run(scenario())
