"""MiniLM on plain ONNX Runtime: the same model code for every contender."""

from base64 import b64encode
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from examples import minilm

PAD = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), 0)


def model_path() -> str:
    return hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx")


def plain_session(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model_path(), options, ["CPUExecutionProvider"])


def token_ids(text: str) -> list[int]:
    return list(minilm.tokenizer().encode(text).ids)


def embed_ids(session: Any, rows: list[list[int]]) -> NDArray[np.float32]:
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for position, row in enumerate(rows):
        ids[position, : len(row)] = row
    feed = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}
    return minilm.pool_tokens(feed, session.run(None, feed)[0])


def embed(session: Any, texts: list[str]) -> NDArray[np.float32]:
    return embed_ids(session, [token_ids(text) for text in texts])


def reply(vector: NDArray[np.float32]) -> dict[str, str]:
    """In base64, so that no server is held back by writing floats as JSON."""
    return {"embedding": b64encode(vector.tobytes()).decode()}
