"""Speech for Whisper to hear, and the log-mel spectrogram that it takes."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from voice import download_voice

SENTENCES = [
    "The weather is very nice today.",
    "Please open the window.",
    "My brother works in a hospital.",
    "We are going to the market.",
    "The children are playing in the garden.",
    "She likes to drink coffee in the morning.",
    "This is a very good question.",
    "The train arrived at the station.",
    "Thank you for your help.",
    "Music makes people happy.",
]
RATE, SECONDS, WINDOW, HOP, BANDS = 16_000, 30, 400, 160, 80


class Recording(NamedTuple):
    samples: NDArray[np.float32]
    rate: int


def synthesise(sentences: list[str]) -> list[Recording]:
    """Speaks each sentence. Call this in a worker, as Piper loads ONNX Runtime."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(download_voice())
    repeatable = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    spoken = ([part.audio_float_array for part in voice.synthesize(text, repeatable)] for text in sentences)
    return [Recording(np.concatenate(parts), voice.config.sample_rate) for parts in spoken]


def log_mel(recording: Recording) -> NDArray[np.float32]:
    """The first 30 seconds, as a batch of one: [1, 80, 3000]."""
    samples = recording.samples[: SECONDS * recording.rate]
    length = len(samples) * RATE // recording.rate
    resampled = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    padded = np.pad(np.pad(resampled, (0, SECONDS * RATE - length)), WINDOW // 2, "reflect")
    frames = sliding_window_view(padded, WINDOW)[::HOP][:-1] * np.hanning(WINDOW + 1)[:-1]
    levels = np.log10(np.maximum(_mel_filters() @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8)[None] + 4) / 4, np.float32)


@cache
def _mel_filters() -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels) and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])
