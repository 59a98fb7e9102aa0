"""A model of the GPU benchmark through gpupool. Every web worker calls one batching session."""

import gpupool
from benchmarks.apps.bare_asgi import BareApp
from benchmarks.apps.gpu_models import MODELS
from benchmarks.apps.setting import Setting


class App(BareApp):
    content_type = b"application/octet-stream"

    def __init__(self) -> None:
        setting = Setting.current()
        pool = gpupool.shared(processes=setting.workers, devices=setting.device)
        self.model = MODELS[setting.variant](setting.model_path)
        self.session = self.model.pooled_session(pool, setting.graphs, setting.batch)

    async def answer(self, request: bytes) -> bytes:
        feed = self.model.feed([request])
        outputs = await gpupool.acall(self.session.run, None, feed)
        return self.model.replies(feed, outputs[0])[0]
