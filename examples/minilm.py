"""What goes into and comes out of all-MiniLM-L6-v2, a small model that embeds sentences."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizing import load_tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"

Feed = dict[str, NDArray[np.int64]]


@cache
def tokenizer() -> Any:
    return load_tokenizer(REPOSITORY)


def tokenize(sentences: list[str]) -> Feed:
    return padded([tokenizer().encode(sentence).ids for sentence in sentences])


def padded(rows: list[list[int]]) -> Feed:
    """Makes one batch of tokenised sentences, padded to the longest."""
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for position, row in enumerate(rows):
        ids[position, : len(row)] = row
        mask[position, : len(row)] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def tokenize_one(sentence: str) -> Feed:
    """A batch of one, which needs no padding."""
    ids = np.array([tokenizer().encode(sentence).ids], np.int64)
    zeros = np.zeros(ids.shape, np.int64)
    return {"input_ids": ids, "attention_mask": zeros + 1, "token_type_ids": zeros}


def pool_tokens(feed: Feed, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
    """One unit vector for each sentence: the direction of the mean of its tokens."""
    total = (hidden * feed["attention_mask"][..., None]).sum(axis=1, dtype=np.float32)
    return total / np.linalg.norm(total, axis=1, keepdims=True)
