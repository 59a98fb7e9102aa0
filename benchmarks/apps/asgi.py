"""MiniLM through gpupool, as a bare ASGI app. The variant says what the web worker sends to the pool."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpupool
from benchmarks.apps import embedding
from benchmarks.apps.setting import Setting
from examples import minilm

SETTING = Setting.current()
Message = dict[str, Any]


class Embedder:
    def __init__(self) -> None:
        self.session = embedding.plain_session(SETTING.threads)

    @gpupool.batched(SETTING.batch, length=len)
    def from_text(self, texts: list[str]) -> list[dict[str, str]]:
        return [embedding.reply(vector) for vector in embedding.embed(self.session, texts)]

    @gpupool.batched(SETTING.batch, length=len)
    def from_tokens(self, rows: list[list[int]]) -> list[dict[str, str]]:
        return [embedding.reply(vector) for vector in embedding.embed_ids(self.session, rows)]


class App:
    def __init__(self) -> None:
        pool = gpupool.shared(processes=SETTING.workers, devices="cpu")
        if SETTING.variant == "feed":
            batching = gpupool.Batching(SETTING.batch, pad=embedding.PAD)
            self.session = pool.session(embedding.model_path(), batching=batching)
        else:
            self.embedder = pool.load(Embedder)

    async def answer(self, text: str) -> dict[str, str]:
        if SETTING.variant == "text":
            return await gpupool.acall(self.embedder.from_text, text)
        if SETTING.variant == "tokens":
            return await gpupool.acall(self.embedder.from_tokens, embedding.token_ids(text))
        feed = minilm.tokenize([text])
        outputs: list[NDArray[np.float32]] = await gpupool.acall(self.session.run, None, feed)
        return embedding.reply(minilm.pool_tokens(feed, outputs[0])[0])

    async def __call__(
        self, scope: Message, receive: Callable[[], Awaitable[Message]], send: Callable[[Message], Awaitable[None]]
    ) -> None:
        request, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            request, more = request + message["body"], message["more_body"]
        body = json.dumps(await self.answer(json.loads(request)["text"])).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
