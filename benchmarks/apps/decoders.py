"""The two decoders of benchmarks.generation: distilgpt2 on the CPU, and a SIMULATED one whose step has a flat cost."""

import threading
import time
from collections.abc import Hashable
from typing import Any

import gpupool
from benchmarks.apps.setting import FLAT_BATCH, FLAT_SECONDS


def flat_token(history: list[int]) -> int:
    """A token that depends on all the earlier ones, so that a wrong cache would show."""
    return (31 * sum(history) + len(history)) % 50_000


class FlatDecoder:
    """One simulated device. It runs a step at a time, which takes as long for a full batch as for one user."""

    def __init__(self) -> None:
        self.caches: dict[Hashable, list[int]] = {}
        self.device = threading.Lock()

    def forget(self, user: Hashable) -> None:
        self.caches.pop(user, None)

    @gpupool.batched(FLAT_BATCH)
    def step(self, steps: list[tuple[Hashable, int, list[int]]]) -> list[int]:
        with self.device:
            time.sleep(FLAT_SECONDS)
        for user, read, tokens in steps:
            self.caches[user] = self.caches.get(user, [])[:read] + tokens
        return [flat_token(self.caches[user]) for user, _, _ in steps]


def load_decoder(model: str, threads: int | None = None) -> Any:
    """With `threads`, distilgpt2 gets ONNX Runtime's own session, and otherwise that of gpupool's worker."""
    if model == "flat":
        return FlatDecoder()
    from gpt2 import Decoder

    def open_session(graph: bytes) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(graph, options)

    return Decoder() if threads is None else Decoder(open_session)


class User:
    """One user's progress, for a server that runs the steps itself."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.read, self.tokens, self.wanted = 0, request["prompt"], request["count"]


def advance(decoder: Any, users: list[User], prompts_apart: bool) -> list[str]:
    """Gives each user's next line. Where rows are not cheap, the others should not be padded to a new prompt."""
    groups = [[user for user in users if bool(user.read) == has_begun] for has_begun in (False, True)]
    for group in filter(None, groups if prompts_apart else [users]):
        tokens = type(decoder).step.__wrapped__(decoder, [(user, user.read, user.tokens) for user in group])
        for user, token in zip(group, tokens, strict=True):
            user.read, user.tokens, user.wanted = user.read + len(user.tokens), [token], user.wanted - 1
            if not user.wanted:
                decoder.forget(user)
    return [f"t{user.tokens[0]}\n" for user in users]
