"""Text to speech that streams WAV audio sentence by sentence, from one copy of the voice for each GPU.

It needs `pip install fastapi gunicorn piper-tts`. On a GPU, see "Libraries that install the CPU wheel" in
docs/libraries.md.

    gunicorn --chdir examples --preload --workers 4 -k asgi --bind 127.0.0.1:8000 speech_service:app
    curl -G 127.0.0.1:8000/speak --data-urlencode 'text=Hello. This is a test.' -o speech.wav
"""

import struct
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, Query
from fastapi.responses import StreamingResponse
from voice import Voice, download_voice

import gpupool

UNKNOWN_LENGTH = 0xFFFFFFFF

app = FastAPI()
voice = gpupool.preload(Voice, download_voice())  # was Voice(download_voice())
rate = voice.sample_rate


@app.get("/speak")
async def speak(text: Annotated[str, Query(min_length=1, max_length=2000)]) -> StreamingResponse:
    async def audio() -> AsyncIterator[bytes]:
        pcm_format = struct.pack("<HHIIHH", 1, 1, rate, 2 * rate, 2, 16)
        yield struct.pack(
            "<4sI8sI16s4sI", b"RIFF", UNKNOWN_LENGTH, b"WAVEfmt ", 16, pcm_format, b"data", UNKNOWN_LENGTH
        )
        async for sentence in gpupool.astream(voice.speak, text):
            yield sentence

    return StreamingResponse(audio(), media_type="audio/wav")
