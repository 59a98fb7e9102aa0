"""A job that labels a folder of images with ResNet-50. It needs the `jobs` extra, and `pip install pillow`.

It also needs a ResNet for ImageNet in ONNX form. To make one, after `pip install torch transformers onnxscript`:

    import torch, transformers
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.onnx.export(model, torch.zeros(2, 3, 224, 224), "resnet50.onnx", dynamic_shapes=[{0: "rows"}])

Then, from this folder, with your images in `photos`:

    gpupool run resnet50.onnx photos --out labels \\
        --preprocess label_images:prepare --postprocess label_images:finish
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps

MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


@cache
def labels() -> dict[str, str]:
    return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]


def prepare(path: str) -> NDArray[np.float32]:
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def finish(path: str, outputs: list[Any]) -> dict[str, Any]:
    scores = outputs[0][0]
    return {"label": labels()[str(scores.argmax())], "confidence": 1 / np.exp(scores - scores.max()).sum()}
