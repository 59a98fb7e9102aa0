"""A SIMULATED model whose batch takes the same time whatever its size, through gpupool with no wait set."""

import time
from typing import Any

import gpupool
from benchmarks.apps.bare_asgi import BareApp
from benchmarks.apps.setting import FLAT_BATCH, FLAT_SECONDS


class Flat:
    @gpupool.batched(FLAT_BATCH)
    def echo(self, items: list[Any]) -> list[Any]:
        time.sleep(FLAT_SECONDS)
        return items


class App(BareApp):
    def __init__(self) -> None:
        self.model = gpupool.shared(processes=1, devices="cpu").load(Flat)

    async def answer(self, request: bytes) -> bytes:
        reply: bytes = await gpupool.acall(self.model.echo, request)
        return reply
