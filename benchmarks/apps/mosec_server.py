"""MiniLM through mosec, which reads --address and --port itself."""

from typing import Any

import mosec

from benchmarks.apps import embedding
from benchmarks.apps.setting import Setting

SETTING = Setting.current()


class Embedder(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.session = embedding.plain_session(SETTING.threads)

    def forward(self, data: Any) -> Any:
        requests = data if SETTING.batch > 1 else [data]
        vectors = embedding.embed(self.session, [request["text"] for request in requests])
        replies = [embedding.reply(vector) for vector in vectors]
        return replies if SETTING.batch > 1 else replies[0]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Embedder, SETTING.workers, SETTING.batch, SETTING.wait_ms, route="/embed")
    server.run()
