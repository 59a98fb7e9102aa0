"""Streams tokens through LitServe, on the port that is its argument.

By default it uses batched streaming, where a batch's users start together. The variant `continuous` uses LitServe's
loop for continuous batching, whose scheduling is written here. Both have its fast queue, if the variant ends in `zmq`.
"""

import sys
from collections.abc import Iterator
from typing import Any

import litserve
from litserve.loops.continuous_batching_loop import ContinuousBatchingLoop, Output
from litserve.utils import LitAPIStatus

from benchmarks.apps.decoders import User, advance, load_decoder
from benchmarks.apps.setting import FLAT_BATCH, Setting

SETTING = Setting.current()
PROMPTS_APART = SETTING.decoder != "flat"


class BatchedStreaming(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.decoder = load_decoder(SETTING.decoder, SETTING.threads)

    def predict(self, requests: list[dict[str, Any]]) -> Iterator[list[str]]:
        users = list(map(User, requests))
        while active := [user for user in users if user.wanted]:  # those who have finished cost nothing more
            lines = dict(zip(active, advance(self.decoder, active, PROMPTS_APART), strict=True))
            yield [lines.get(user, "") for user in users]

    def encode_response(self, outputs: Iterator[list[str]]) -> Any:  # FastAPI reads this annotation
        yield from outputs


class Continuous(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.decoder = load_decoder(SETTING.decoder, SETTING.threads)
        self.users: dict[str, User] = {}

    def add_request(self, uid: str, request: dict[str, Any]) -> None:
        self.users[uid] = User(request)

    def has_capacity(self) -> bool:
        return len(self.users) < FLAT_BATCH

    def has_active_requests(self) -> bool:
        return bool(self.users)

    def step(self, previous: object) -> list[Output]:
        users = dict(self.users)
        lines = advance(self.decoder, list(users.values()), PROMPTS_APART)
        outputs = [Output(uid, line, LitAPIStatus.OK) for uid, line in zip(users, lines, strict=True)]
        for uid in [uid for uid, user in users.items() if not user.wanted]:
            del self.users[uid]
            outputs.append(Output(uid, "", LitAPIStatus.FINISH_STREAMING))
        return outputs

    def predict(self, request: object) -> Iterator[str]:
        raise NotImplementedError("the loop calls step")
        yield

    def encode_response(self, output: str) -> str:
        return output


if __name__ == "__main__":
    if SETTING.variant.startswith("continuous"):
        api = Continuous(FLAT_BATCH, api_path="/generate", stream=True, loop=ContinuousBatchingLoop())
    else:
        api = BatchedStreaming(FLAT_BATCH, SETTING.wait_ms / 1000, api_path="/generate", stream=True)
    has_fast_queue = SETTING.variant.endswith("zmq")
    server = litserve.LitServer(
        api, "cpu", workers_per_device=SETTING.workers, timeout=False, fast_queue=has_fast_queue
    )
    server.run("127.0.0.1", sys.argv[1], num_api_servers=1, log_level="warning", generate_client_file=False)
