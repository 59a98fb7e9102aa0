"""Real sentences as HTTP requests, with the checks of their replies."""

import json
from base64 import b64decode

import numpy as np

from benchmarks import common
from benchmarks.apps import embedding
from benchmarks.servers import CHECKED, Traffic
from examples.sentences import read_sentences


class Texts:
    """Sentences of 5 to 40 tokens, and the right embeddings of the first few."""

    def __init__(self) -> None:
        self._texts = [text for text in read_sentences(1000) if 5 <= len(embedding.token_ids(text)) <= 40]
        np.random.default_rng(0).shuffle(self._texts)
        self._vectors = common.in_child(_embed_singly, self._texts[:CHECKED])

    def to_embed(self) -> Traffic:
        return Traffic(self._bodies(), lambda at, reply: self._check(at, json.loads(reply)["embedding"]))

    def to_embed_in_triton(self) -> Traffic:
        """The same in the JSON of the KServe protocol, which is all that Triton speaks."""
        tensors = ({"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": [text]} for text in self._texts)
        return Traffic(
            [json.dumps({"inputs": [tensor]}).encode() for tensor in tensors],
            lambda at, reply: self._check(at, json.loads(reply)["outputs"][0]["data"][0]),
            "/v2/models/embed/infer",
        )

    def to_echo(self) -> Traffic:
        def check(position: int, reply: bytes) -> None:
            if json.loads(reply) != {"text": self._texts[position]}:
                raise AssertionError(f"the no-op model answered {reply!r} to {self._texts[position]!r}")

        return Traffic(self._bodies(), check)

    def _bodies(self) -> list[bytes]:
        return [json.dumps({"text": text}).encode() for text in self._texts]

    def _check(self, position: int, encoded: str) -> None:
        np.testing.assert_allclose(np.frombuffer(b64decode(encoded), "f4"), self._vectors[position], atol=1e-4)


def _embed_singly(texts: list[str]) -> common.Floats:
    session = embedding.plain_session(1)
    return np.concatenate([embedding.embed(session, [text]) for text in texts])
