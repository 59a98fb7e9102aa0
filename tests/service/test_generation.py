"""The generation service of examples/, with the real distilgpt2."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import numpy as np
from gpt2 import END, REPOSITORY
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizing import load_tokenizer

from tests.support.processes import ROOT, wait_until

PROMPTS = {
    "Once upon a time": 12,
    "The best thing about a small kitchen is": 5,
    "When the train finally reached the coast, the passengers": 9,
    "Hello": 7,
    "In a report published on Monday, scientists said that": 1,
    "She opened the door and": 10,
}
WATCHED = """
    import gpupool
    from generation_service import app, decoder

    @app.get("/health")
    def health():
        batches = gpupool.shared().stats().batches
        return {"users": sum(gpupool.broadcast(decoder.count_users)), "largest": max(batches.sizes, default=0)}
    """


def plain_loop(weights, tokens, count):
    """GPT-2 in NumPy, for one user and with no cache."""

    def normalised(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"transformer.{name}.weight"] + weights[f"transformer.{name}.bias"]

    def linear(x, name):
        return x @ weights[f"transformer.{name}.weight"] + weights[f"transformer.{name}.bias"]

    words, start = weights["transformer.wte.weight"], len(tokens)
    while len(tokens) < start + count:
        length = len(tokens)
        x = words[tokens] + weights["transformer.wpe.weight"][:length]
        for layer in (f"h.{n}" for n in range(6)):
            heads = linear(normalised(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(length, 3, 12, 64)
            queries, keys, values = heads.transpose(1, 2, 0, 3)
            scores = np.where(np.tri(length), queries @ keys.swapaxes(1, 2) / 8, -np.inf)
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            read = shares / shares.sum(-1, keepdims=True) @ values
            x = x + linear(read.swapaxes(0, 1).reshape(length, -1), f"{layer}.attn.c_proj")
            wide = linear(normalised(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            gelu = wide * (1 + np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3))) / 2
            x = x + linear(gelu, f"{layer}.mlp.c_proj")
        if (token := int(np.argmax(words @ normalised(x[-1], "ln_f")))) == END:
            break
        tokens = [*tokens, token]
    return tokens[start:]


def test_each_user_gets_the_tokens_of_a_plain_loop_and_one_who_leaves_is_forgotten(servers):
    weights, tokenizer = load_file(hf_hub_download(REPOSITORY, "model.safetensors")), load_tokenizer(REPOSITORY)
    servers.scripts.write("watched.py", WATCHED)
    server = servers.start(
        *("-m", "uvicorn", "--app-dir", servers.folder, "--host", "127.0.0.1", "--port", "{port}", "watched:app"),
        env={"PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"},
    )

    def path(prompt, count):
        return f"/generate?{urlencode({'prompt': prompt, 'tokens': count})}"

    def events(prompt):
        with server.open(path(prompt, PROMPTS[prompt])) as response:
            assert response.headers["Content-Type"].startswith("text/event-stream")
            return [json.loads(line.removeprefix(b"data: ")) for line in response if line.strip()]

    with server.open(path("One, two, three, four,", 1000)) as leaver, ThreadPoolExecutor(len(PROMPTS)) as threads:
        leaver.readline()
        answers = list(threads.map(events, PROMPTS))
        wait_until(lambda: server.get("/health")["users"] == 1)
    wait_until(lambda: server.get("/health")["users"] == 0, 10)
    assert server.get("/health")["largest"] > 1
    for (prompt, count), answer in zip(PROMPTS.items(), answers, strict=True):
        expected = plain_loop(weights, tokenizer.encode(prompt).ids, count)
        assert [event["token"] for event in answer] == expected
        assert "".join(event["text"] for event in answer) == tokenizer.decode(expected)
    assert server.get(path("Too long", 1024)) == {"status": 422}
    server.stop()
    servers.wait_until_nothing_is_left()
