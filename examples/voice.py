"""A Piper voice. Piper builds its own ONNX Runtime session, so it is imported only inside the worker."""

from collections.abc import Iterator

from huggingface_hub import hf_hub_download

import gpupool

REPOSITORY = "rhasspy/piper-voices"
FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def download_voice() -> str:
    hf_hub_download(REPOSITORY, f"{FILE}.json")
    return hf_hub_download(REPOSITORY, FILE)


class Voice:
    def __init__(self, path: str) -> None:
        from piper import PiperVoice

        worker = gpupool.current_worker()
        self._voice = PiperVoice.load(path, use_cuda=worker is not None and worker.device != "cpu")
        self.sample_rate: int = self._voice.config.sample_rate

    def speak(self, text: str) -> Iterator[bytes]:
        """16-bit mono samples, one sentence at a time."""
        for sentence in self._voice.synthesize(text):
            yield sentence.audio_int16_bytes
