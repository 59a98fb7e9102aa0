"""Streams tokens through gpupool, or with the variant `threads` from a thread for each user in this one process."""

import asyncio
import json
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import cycle
from typing import Any

from generating import generate

import gpupool
from benchmarks.apps.bare_asgi import Message
from benchmarks.apps.decoders import User, advance, load_decoder
from benchmarks.apps.setting import Setting


class App:
    def __init__(self) -> None:
        setting = Setting.current()
        if setting.variant != "threads":
            self.decoder = gpupool.shared(processes=setting.workers, devices="cpu").load(load_decoder, setting.decoder)
            self.lines = self.through_the_pool
            return
        # Each worker of the others is a simulated device. On the CPU, these threads share one session.
        copies = setting.workers if setting.decoder == "flat" else 1
        self.decoders = cycle([load_decoder(setting.decoder, setting.threads) for _ in range(copies)])
        self.lines = self.from_a_thread

    async def through_the_pool(self, request: dict[str, Any]) -> AsyncGenerator[str, None]:
        async with aclosing(generate(self.decoder, request["prompt"], request["count"])) as tokens:
            async for token in tokens:
                yield f"t{token}\n"

    async def from_a_thread(self, request: dict[str, Any]) -> AsyncGenerator[str, None]:
        user, decoder, has_left = User(request), next(self.decoders), threading.Event()
        loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

        def run() -> None:
            while user.wanted and not has_left.is_set():
                loop.call_soon_threadsafe(lines.put_nowait, *advance(decoder, [user], prompts_apart=False))
            decoder.forget(user)

        threading.Thread(target=run).start()
        try:
            for _ in range(request["count"]):
                yield await lines.get()
        finally:
            has_left.set()

    async def __call__(
        self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body, more = body + message["body"], message["more_body"]
        has_left = asyncio.ensure_future(receive())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        async with aclosing(self.lines(json.loads(body))) as lines:
            async for line in lines:
                if has_left.done():
                    break
                await send({"type": "http.response.body", "body": line.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b""})
