"""Ten threads transcribe speech with one copy of Whisper-tiny, while a pool of CPU workers prepares the audio.

It needs the `examples` extra, and `pip install piper-tts` to speak the recordings. On a GPU, see "Libraries that
install the CPU wheel" in docs/libraries.md.

    python examples/transcribe.py
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from audio import SENTENCES, Recording, log_mel, synthesise
from numpy.typing import NDArray
from tokenizing import load_tokenizer

import gpupool

REPOSITORY = "Xenova/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MOST_TOKENS = 224
HEADS, HEAD_SIZE = 6, 64
THREADS = 10


class Whisper:
    """Greedy decoding. The encoded audio and the decoder's cache stay on the device; only logits come back."""

    def __init__(self) -> None:
        self.encoder = gpupool.InferenceSession(f"hf://{REPOSITORY}/onnx/encoder_model.onnx")
        self.decoder = gpupool.InferenceSession(f"hf://{REPOSITORY}/onnx/decoder_model_merged.onnx")
        self.tokenizer = load_tokenizer(REPOSITORY)
        vocabulary = self.tokenizer.get_vocab()
        self.prompt, self.end = [vocabulary[token] for token in PROMPT], vocabulary["<|endoftext|>"]
        self.cache_names = [each.name for each in self.decoder.get_inputs() if each.name.startswith("past_")]

    def __call__(self, features: NDArray[np.float32]) -> str:
        # Named, as the other outputs are 216 MB of attention maps.
        (encoded,) = self.encoder.run_on_device(["last_hidden_state"], {"input_features": features})
        cache: dict[str, Any] = dict.fromkeys(self.cache_names, np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32))
        tokens: list[int] = []
        for _ in range(MOST_TOKENS):
            # The first step fills the whole cache. Later ones extend only the part that attends to the text.
            changing = [name for name in cache if not tokens or ".decoder." in name]
            step = {"input_ids": [tokens[-1:] or self.prompt], "use_cache_branch": [bool(tokens)]}
            logits, *present = self.decoder.run_on_device(
                ["logits", *(name.replace("past_key_values", "present") for name in changing)],
                {"encoder_hidden_states": encoded, **step, **cache},
            )
            cache.update(zip(changing, present, strict=True))
            token = int(logits.numpy()[0, -1, : self.end + 1].argmax())  # those after `end` are not text
            if token == self.end:
                break
            tokens.append(token)
        return str(self.tokenizer.decode(tokens)).strip()


def transcribe_all(recordings: list[Recording], whisper: Whisper, cpus: gpupool.Pool) -> list[str]:
    def transcribe(recording: Recording) -> str:
        return whisper(cpus.apply(log_mel, [recording]))

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(transcribe, recordings))


def main() -> None:
    with gpupool.Pool(1) as gpu, gpupool.Pool(devices="cpu") as cpus:
        recordings = cpus.apply(synthesise, [SENTENCES])
        print(*transcribe_all(recordings, gpu.load(Whisper), cpus), sep="\n")


if __name__ == "__main__":
    main()
