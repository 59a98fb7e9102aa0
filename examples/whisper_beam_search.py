"""Runs Whisper with the WhisperBeamSearch operator from 10 threads, and then tries to batch it.

scripts/try-whisper-beam-search converts the model, installs what this needs, and runs it.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from audio import SENTENCES, log_mel, synthesise
from numpy.typing import NDArray
from transformers import WhisperTokenizer

import gpupool

SETTINGS = {
    "max_length": np.array([48], np.int32),
    "min_length": np.array([1], np.int32),
    "num_beams": np.array([2], np.int32),
    "num_return_sequences": np.array([1], np.int32),
    "length_penalty": np.array([1], np.float32),
    "repetition_penalty": np.array([1], np.float32),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="the converter's *_beamsearch.onnx")
path = parser.parse_args().model
tokenizer = WhisperTokenizer.from_pretrained("openai/whisper-tiny")


def transcribe(session: gpupool.InferenceSession, features: NDArray[np.float32]) -> str:
    (sequences,) = session.run(["sequences"], {"input_features": features, **SETTINGS})
    return str(tokenizer.decode(sequences[0, 0], skip_special_tokens=True)).strip()


with gpupool.Pool(devices="cpu") as cpus:
    spectrograms = cpus.map(log_mel, cpus.apply(synthesise, [SENTENCES]))

with gpupool.Pool(1) as pool, ThreadPoolExecutor(10) as threads:
    session = pool.session(path)
    serial = [transcribe(session, features) for features in spectrograms]
    print(f"On {session.get_providers()[0]}:", *serial, sep="\n  ")
    if (threaded := list(threads.map(partial(transcribe, session), spectrograms))) != serial:
        sys.exit(f"10 threads got other texts: {threaded}")
    print("10 threads got the same texts as serial runs.")
    pool.unload(session)

    session = pool.session(path, batching=gpupool.Batching(10, max_wait=0.1, shared=list(SETTINGS)))
    if (batched := list(threads.map(partial(transcribe, session), spectrograms))) != serial:
        sys.exit(f"With batching, 10 threads got other texts: {batched}")
    if reason := session.why_unbatched():
        print(f"Batching was refused, as {reason}")
    else:
        print(f"Batching was accepted, with the same texts. Batches by size: {pool.stats().batches.sizes}")
