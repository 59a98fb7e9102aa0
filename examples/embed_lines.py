"""A job that embeds each line of a text file with MiniLM. It needs the `jobs` and `examples` extras.

    cd examples
    printf 'A cat sleeps.\\nInterest rates rose in May.\\n' > lines.txt
    gpupool run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx lines.txt --out embeddings \\
        --preprocess embed_lines:prepare --postprocess embed_lines:finish \\
        --pad input_ids=0 --pad attention_mask=0 --pad token_type_ids=0
"""

from typing import Any

import numpy as np
from minilm import Feed, tokenize_one


def prepare(line: str) -> Feed:
    return tokenize_one(line)


def finish(line: str, outputs: list[Any]) -> dict[str, Any]:
    total = outputs[0][0].sum(axis=0)  # any padding has been trimmed off again
    return {"embedding": total / np.linalg.norm(total)}
