"""The two models of the GPU benchmark: the same code for every contender, with no tokenizer and no network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]


class Model(ABC):
    title: ClassVar[str]
    pad: ClassVar[dict[str, int] | None] = None
    searches: ClassVar[Sequence[str | None]] = (None,)  # the ways for cuDNN to choose convolutions that are worth a try

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def make_requests(self, count: int) -> list[bytes]:
        """Seeded inputs, as a client would send them."""

    @abstractmethod
    def feed(self, requests: Sequence[bytes]) -> Feed: ...

    @abstractmethod
    def replies(self, feed: Feed, output: NDArray[np.float32]) -> list[bytes]: ...

    def plain_session(self, device: str, search: str | None = None, threads: int = 0) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # the usual ResNet-50 has an unused weight
        if device == "cpu":
            return onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        onnxruntime.preload_dlls()
        providers = [("CUDAExecutionProvider", {"cudnn_conv_algo_search": search} if search else {})]
        session = onnxruntime.InferenceSession(self.path, options, providers, enable_fallback=False)
        if session.get_providers()[0] != "CUDAExecutionProvider":
            raise RuntimeError("the session is on the CPU: run `gpupool doctor`")
        return session

    def pooled_session(self, pool: Any, graphs: bool | str, batch: int | None) -> Any:
        import gpupool

        options = gpupool.SessionOptions()
        options.log_severity_level = 3
        batching = gpupool.Batching(batch, pad=self.pad) if batch else None
        return pool.session(self.path, options, batching=batching, graphs=graphs)


class MiniLM(Model):
    """A request is 5 to 40 token ids, and its reply is the mean of their vectors."""

    title = "MiniLM"
    pad: ClassVar[dict[str, int]] = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}

    def make_requests(self, count: int) -> list[bytes]:
        random = np.random.default_rng(0)
        return [random.integers(1000, 30_000, length).tobytes() for length in random.integers(5, 41, count)]

    def feed(self, requests: Sequence[bytes]) -> Feed:
        longest = max(map(len, requests))
        padded = bytearray().join(request.ljust(longest, b"\0") for request in requests)
        ids = np.frombuffer(padded, np.int64).reshape(len(requests), -1)
        return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}

    def replies(self, feed: Feed, output: NDArray[np.float32]) -> list[bytes]:
        lengths = feed["attention_mask"].sum(axis=1)
        return [row[:length].mean(axis=0).tobytes() for row, length in zip(output, lengths, strict=True)]


class ResNet(Model):
    """A request is an image of bytes, and its reply is the logits."""

    title = "ResNet-50"
    searches = ("HEURISTIC", "EXHAUSTIVE")
    _SHAPE = (3, 224, 224)

    def __init__(self, path: str) -> None:
        import onnx

        super().__init__(path)
        graph = onnx.load(path, load_external_data=False).graph
        (self._input,) = {each.name for each in graph.input} - {each.name for each in graph.initializer}

    def make_requests(self, count: int) -> list[bytes]:
        """They differ in brightness, as noise alone would give them all nearly the same answer."""
        random = np.random.default_rng(0)
        return [random.integers(0, most, self._SHAPE, np.uint8).tobytes() for most in random.integers(16, 257, count)]

    def feed(self, requests: Sequence[bytes]) -> Feed:
        pixels = np.frombuffer(b"".join(requests), np.uint8).reshape(-1, *self._SHAPE)
        return {self._input: np.multiply(pixels, np.float32(1 / 255), dtype=np.float32)}

    def replies(self, feed: Feed, output: NDArray[np.float32]) -> list[bytes]:
        return [row.tobytes() for row in output]


MODELS: dict[str, type[Model]] = {MiniLM.title: MiniLM, ResNet.title: ResNet}


def assert_close(found: NDArray[np.float32], expected: NDArray[np.float32], what: str) -> None:
    """Within 2% of each row's largest value, as a GPU's TF32 kernels round differently for each shape."""
    allowed = 0.02 * np.abs(expected).max(axis=-1, keepdims=True)
    if found.shape != expected.shape or not (np.abs(found - expected) <= allowed).all():
        raise AssertionError(f"{what} gave a wrong answer")
