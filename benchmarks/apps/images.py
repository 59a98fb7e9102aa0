"""How a JPEG file becomes a model's input: the same code for every contender."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 224


def decode(path: str | io.BytesIO) -> NDArray[np.float32]:
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255)


def decode_all(paths: list[str]) -> NDArray[np.float32]:
    return np.stack([decode(path) for path in paths])


def decode_sample(sample: dict[str, bytes]) -> NDArray[np.float32]:
    return decode(io.BytesIO(sample["jpg"]))
