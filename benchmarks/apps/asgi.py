"""MiniLM through gpupool, as a bare ASGI app. The variant says what the web worker sends to the pool."""

import json

import numpy as np
from numpy.typing import NDArray

import gpupool
from benchmarks.apps import embedding
from benchmarks.apps.bare_asgi import BareApp
from benchmarks.apps.setting import Setting
from examples import minilm

SETTING = Setting.current()


class Embedder:
    def __init__(self) -> None:
        self.session = embedding.plain_session(SETTING.threads)

    @gpupool.batched(SETTING.batch, length=len)
    def from_text(self, texts: list[str]) -> list[dict[str, str]]:
        return [embedding.reply(vector) for vector in embedding.embed(self.session, texts)]

    @gpupool.batched(SETTING.batch, length=len)
    def from_tokens(self, rows: list[list[int]]) -> list[dict[str, str]]:
        return [embedding.reply(vector) for vector in embedding.embed_ids(self.session, rows)]


class App(BareApp):
    def __init__(self) -> None:
        pool = gpupool.shared(processes=SETTING.workers, devices="cpu")
        if SETTING.variant == "feed":
            batching = gpupool.Batching(SETTING.batch, pad=embedding.PAD)
            self.session = pool.session(embedding.model_path(), batching=batching)
        else:
            self.embedder = pool.load(Embedder)

    async def answer(self, request: bytes) -> bytes:
        return json.dumps(await self._embed(json.loads(request)["text"])).encode()

    async def _embed(self, text: str) -> dict[str, str]:
        if SETTING.variant == "text":
            return await gpupool.acall(self.embedder.from_text, text)
        if SETTING.variant == "tokens":
            return await gpupool.acall(self.embedder.from_tokens, embedding.token_ids(text))
        feed = minilm.tokenize([text])
        outputs: list[NDArray[np.float32]] = await gpupool.acall(self.session.run, None, feed)
        return embedding.reply(minilm.pool_tokens(feed, outputs[0])[0])
