"""MiniLM through LitServe, on the port that is its argument. The variant `zmq` turns on its fast queue."""

import sys
from typing import Any

import litserve

from benchmarks.apps import embedding
from benchmarks.apps.setting import Setting

SETTING = Setting.current()


class Embedder(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.session = embedding.plain_session(SETTING.threads)

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    def predict(self, data: Any) -> Any:
        vectors = embedding.embed(self.session, data if SETTING.batch > 1 else [data])
        replies = [embedding.reply(vector) for vector in vectors]
        return replies if SETTING.batch > 1 else replies[0]


if __name__ == "__main__":
    api = Embedder(SETTING.batch, SETTING.wait_ms / 1000, api_path="/embed")
    server = litserve.LitServer(api, "cpu", workers_per_device=SETTING.workers, fast_queue=SETTING.variant == "zmq")
    server.run("127.0.0.1", sys.argv[1], num_api_servers=1, log_level="warning", generate_client_file=False)
