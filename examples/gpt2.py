"""distilgpt2 as a decoder that keeps each user's cache, and advances any number of users by one step at once.

The Hub has the model as safetensors, so its ONNX graph is written out here.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx.parser
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from safetensors.numpy import load_file

import gpupool

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH = 6, 12, 64
LONGEST = 1024  # tokens, of a prompt and its continuation together
END = 50256  # the token that ends a text

# A user, how many of its tokens the decoder has read, and the tokens that follow those.
Step = tuple[Hashable, int, list[int]]

GRAPH = """
    <ir_version: 9, opset_import: ["": 18]>
    gpt2 (int64[N,T] tokens, int64[N,T] positions, float[N,1,T,S] mask, {pasts}) => (int64[N] next, {presents})
    <int64[5] apart = {{0, 0, 3, 12, 64}}, int64[3] joined = {{0, 0, 768}}, int64 q = {{0}}, int64 k = {{1}},
     int64 v = {{2}}, int64 last = {{-1}}, float root = {{8}}, float half = {{0.5}}, float one = {{1}},
     float cubic = {{0.044715}}, float slope = {{0.7978845608}}> {{
        words = Gather(wte_weight, tokens)
        places = Gather(wpe_weight, positions)
        x0 = Add(words, places)
        {layers}
        ending = Gather<axis=1>(x6, last)
        normal = LayerNormalization(ending, ln_f_weight, ln_f_bias)
        logits = Gemm<transB=1>(normal, wte_weight)
        next = ArgMax<axis=1, keepdims=0>(logits)
    }}"""
# `@` stands for a layer's prefix. Keys and values have the shape [users, heads, tokens, width].
LAYER = """
    @normal = LayerNormalization({x}, @ln_1_weight, @ln_1_bias)
    @product = MatMul(@normal, @attn_c_attn_weight)  @all = Add(@product, @attn_c_attn_bias)
    @split = Reshape(@all, apart)  @heads = Transpose<perm=[2, 0, 3, 1, 4]>(@split)
    @queries = Gather(@heads, q)  @new_keys = Gather(@heads, k)  @new_values = Gather(@heads, v)
    @keys = Concat<axis=2>(@old_keys, @new_keys)  @values = Concat<axis=2>(@old_values, @new_values)
    @turned = Transpose<perm=[0, 1, 3, 2]>(@keys)  @matches = MatMul(@queries, @turned)
    @scores = Div(@matches, root)  @masked = Add(@scores, mask)  @shares = Softmax(@masked)
    @read = MatMul(@shares, @values)  @by_token = Transpose<perm=[0, 2, 1, 3]>(@read)
    @flat = Reshape(@by_token, joined)  @projected = MatMul(@flat, @attn_c_proj_weight)
    @attended = Add(@projected, @attn_c_proj_bias)  @middle = Add({x}, @attended)

    @renormal = LayerNormalization(@middle, @ln_2_weight, @ln_2_bias)
    @widened = MatMul(@renormal, @mlp_c_fc_weight)  @wide = Add(@widened, @mlp_c_fc_bias)
    @square = Mul(@wide, @wide)  @bend = Mul(@square, cubic)  @factor = Add(@bend, one)  @bent = Mul(@wide, @factor)
    @steep = Mul(@bent, slope)  @tanh = Tanh(@steep)  @twice = Add(@tanh, one)  @gate = Mul(@twice, half)
    @gelu = Mul(@wide, @gate)  @narrowed = MatMul(@gelu, @mlp_c_proj_weight)
    @change = Add(@narrowed, @mlp_c_proj_bias)  {y} = Add(@middle, @change)"""
PASTS = [f"h_{layer}_old_{part}" for layer in range(LAYERS) for part in ("keys", "values")]


def build_model() -> bytes:
    layers = [LAYER.format(x=f"x{n}", y=f"x{n + 1}").replace("@", f"h_{n}_") for n in range(LAYERS)]
    pasts = ", ".join(f"float[N,12,P,64] {name}" for name in PASTS)
    presents = ", ".join(f"float[N,12,T,64] {name.replace('old', 'new')}" for name in PASTS)
    text = GRAPH.format(pasts=pasts, presents=presents, layers="\n".join(layers))
    model = onnx.parser.parse_model(text)
    for key, array in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        if (name := key.removeprefix("transformer.").replace(".", "_")) in text:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return bytes(model.SerializeToString())


class Decoder:
    def __init__(self, open_session: Callable[[bytes], Any] = gpupool.InferenceSession) -> None:
        self.session = open_session(build_model())
        self.caches: dict[Hashable, np.ndarray] = {}  # by user: its keys and values, in the order of PASTS

    def forget(self, user: Hashable) -> None:
        self.caches.pop(user, None)

    def count_users(self) -> int:
        return len(self.caches)

    @gpupool.batched(max_batch=32, length=lambda step: len(step[2]))
    def step(self, steps: list[Step]) -> list[int]:
        """Gives each user's next token. A step says where its tokens go, so repeating it does no harm."""
        old, new = max(read for _, read, _ in steps), max(len(tokens) for _, _, tokens in steps)
        ids, positions = np.zeros((2, len(steps), new), np.int64)
        pasts = np.zeros((len(PASTS), len(steps), HEADS, old, HEAD_WIDTH), np.float32)
        mask = np.full((len(steps), 1, new, old + new), -1e9, np.float32)
        for row, (user, read, tokens) in enumerate(steps):
            count = len(tokens)  # they are padded on the left, so that every row ends with a real token
            ids[row, -count:], positions[row, -count:] = tokens, range(read, read + count)
            if read:
                pasts[:, row, :, :read] = self.caches[user][:, :, :read]
            mask[row, 0, :, :read] = 0
            mask[row, 0, -count:, -count:] *= 1 - np.tri(count)
        feed = {"tokens": ids, "positions": positions, "mask": mask, **dict(zip(PASTS, pasts, strict=True))}
        following, *presents = self.session.run(None, feed)
        added = np.stack(presents)
        for row, (user, read, tokens) in enumerate(steps):
            self.caches[user] = np.concatenate([pasts[:, row, :, :read], added[:, row, :, -len(tokens) :]], axis=2)
        return [int(token) for token in following]
