"""A model of the GPU benchmark through mosec, which reads --address and --port itself."""

from typing import Any

import mosec

from benchmarks.apps.gpu_models import MODELS
from benchmarks.apps.setting import Setting

SETTING = Setting.current()


class Inference(mosec.Worker):
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        self.model = MODELS[SETTING.variant](SETTING.model_path)
        # Batches have every size, and an exhaustive search for each would stall it.
        self.session = self.model.plain_session(SETTING.device, "HEURISTIC", SETTING.threads)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        feed = self.model.feed(data if SETTING.batch > 1 else [data])
        replies = self.model.replies(feed, self.session.run(None, feed)[0])
        return replies if SETTING.batch > 1 else replies[0]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Inference, SETTING.workers, SETTING.batch, SETTING.wait_ms, route="/infer")
    server.run()
