"""A Piper voice. Piper builds its own ONNX Runtime session, so it is imported only inside the worker."""

from collections.abc import Iterator

from huggingface_hub import hf_hub_download

import gpupool

REPOSITORY = "rhasspy/piper-voices"


def download_voice(name: str = "en_US-ljspeech-medium") -> str:
    locale, speaker, quality = name.split("-")
    file = f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
    hf_hub_download(REPOSITORY, f"{file}.json")
    return hf_hub_download(REPOSITORY, file)


class Voice:
    def __init__(self, path: str) -> None:
        from piper import PiperVoice

        # This makes Piper's session one of gpupool's, which the worker can free and load again.
        with gpupool.patch(providers=["CUDAExecutionProvider", "CPUExecutionProvider"]):
            self._voice = PiperVoice.load(path)
        self.sample_rate: int = self._voice.config.sample_rate

    def speak(self, text: str) -> Iterator[bytes]:
        """16-bit mono samples, one sentence at a time."""
        for sentence in self._voice.synthesize(text):
            yield sentence.audio_int16_bytes
