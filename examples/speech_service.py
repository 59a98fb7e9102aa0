"""Text to speech in several voices, which streams WAV audio sentence by sentence.

There may be more voices than the GPU holds: the one that has been silent longest makes room. A voice also leaves after
IDLE_SECONDS without a request, on the CPU too. Either way, its next request brings it back.

It needs `pip install fastapi gunicorn piper-tts`. On a GPU, see "Libraries that install the CPU wheel" in
docs/libraries.md.

    gunicorn --chdir examples --preload --workers 4 -k asgi --bind 127.0.0.1:8000 speech_service:app
    curl -G 127.0.0.1:8000/speak -d voice=en_US-john-medium --data-urlencode 'text=Hello. This is a test.' -o speech.wav
    curl 127.0.0.1:8000/voices
"""

import os
import struct
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from voice import Voice, download_voice

import gpupool

NAMES = os.environ.get("VOICES", "en_US-ljspeech-medium,en_US-john-medium,en_GB-cori-high").split(",")
UNKNOWN_LENGTH = 0xFFFFFFFF

app = FastAPI()
pool = gpupool.shared(unload_after=float(os.environ.get("IDLE_SECONDS", 60)))
voices = {name: pool.load(Voice, download_voice(name)) for name in NAMES}  # was Voice(download_voice(name))
rates = {name: voice.sample_rate for name, voice in voices.items()}
for name, handle in voices.items():
    pool.label(handle, name)


@app.get("/speak")
async def speak(text: Annotated[str, Query(min_length=1, max_length=2000)], voice: str = NAMES[0]) -> StreamingResponse:
    if voice not in voices:
        raise HTTPException(404, f"the voices are {', '.join(NAMES)}")

    async def audio() -> AsyncIterator[bytes]:
        pcm_format = struct.pack("<HHIIHH", 1, 1, rates[voice], 2 * rates[voice], 2, 16)
        yield struct.pack(
            "<4sI8sI16s4sI", b"RIFF", UNKNOWN_LENGTH, b"WAVEfmt ", 16, pcm_format, b"data", UNKNOWN_LENGTH
        )
        async for sentence in gpupool.astream(voices[voice].speak, text):
            yield sentence

    return StreamingResponse(audio(), media_type="audio/wav")


@app.get("/voices")
def list_voices() -> dict[str, dict[str, int]]:
    """How many workers have each voice loaded, and how often it has come back."""
    stats = pool.stats().by_resident
    return {name: {"loaded": len(stats[name].loaded_in), "reloads": stats[name].reload_time.count} for name in NAMES}
