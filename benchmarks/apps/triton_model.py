"""MiniLM as a model of Triton's Python backend, which runs each instance in a process of its own."""

from typing import Any

import numpy as np
import triton_python_backend_utils as backend

from benchmarks.apps import embedding
from benchmarks.apps.setting import Setting


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self.session = embedding.plain_session(Setting.current().threads)

    def execute(self, requests: list[Any]) -> list[Any]:
        texts = [backend.get_input_tensor_by_name(request, "text").as_numpy().item().decode() for request in requests]
        replies = [embedding.reply(vector)["embedding"] for vector in embedding.embed(self.session, texts)]
        tensors = [backend.Tensor("embedding", np.array([[reply]], object)) for reply in replies]
        return [backend.InferenceResponse([tensor]) for tensor in tensors]
