"""ResNet-50 with its published weights, as an ONNX graph. The Hub has it only as safetensors."""

from huggingface_hub import hf_hub_download
from onnx import numpy_helper

from tests.support import models


def resnet_50():
    from safetensors.numpy import load_file  # only now, as the tests of the GPU wheel go without it

    weights = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    nodes, used = [], {}

    def add(operator, *inputs):
        nodes.append(f"t{len(nodes)} = {operator}({', '.join(inputs)})")
        return f"t{len(nodes) - 1}"

    def weight(name):
        used[f"w{len(used)}"] = weights[name]
        return f"w{len(used) - 1}"

    def convolve(x, layer, stride=1):
        margin = weights[f"{layer}.convolution.weight"].shape[-1] // 2
        x = add(f"Conv<strides={[stride] * 2}, pads={[margin] * 4}>", x, weight(f"{layer}.convolution.weight"))
        parts = "weight", "bias", "running_mean", "running_var"
        return add("BatchNormalization", x, *[weight(f"{layer}.normalization.{part}") for part in parts])

    x = add("Relu", convolve("image", "resnet.embedder.embedder", 2))
    x = add("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", x)
    for stage, depth in enumerate([3, 4, 6, 3]):
        for place in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{place}", 2 if stage and not place else 1
            y = add("Relu", convolve(x, f"{block}.layer.0"))
            y = convolve(add("Relu", convolve(y, f"{block}.layer.1", stride)), f"{block}.layer.2")
            x = add("Relu", add("Add", y, x if place else convolve(x, f"{block}.shortcut", stride)))
    features = add("Flatten", add("GlobalAveragePool", x))
    logits = add("Gemm<transB=1>", features, weight("classifier.1.weight"), weight("classifier.1.bias"))
    model = models.model(
        f"""g (float[N,3,H,W] image) => (float[N,2048] features, float[N,1000] odds, int64[N] label) {{
        {" ".join(nodes)} features = Identity({features}) odds = Softmax({logits})
        label = ArgMax<axis=1, keepdims=0>({logits}) }}"""
    )
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in used.items())
    return model.SerializeToString()
