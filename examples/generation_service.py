"""Text generation over server-sent events. Users join and leave a running batch at any token.

It needs `pip install fastapi uvicorn tokenizers safetensors`. Each user's cache stays in one worker, which frees it
when the text ends or the client leaves.

    uvicorn --app-dir examples --host 127.0.0.1 --port 8000 generation_service:app
    curl -N -G 127.0.0.1:8000/generate --data-urlencode 'prompt=The best thing about a small kitchen is'
"""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from generating import generate
from gpt2 import END, LONGEST, REPOSITORY, Decoder
from tokenizing import load_tokenizer

import gpupool

app = FastAPI()
decoder = gpupool.preload(Decoder)
tokenizer = load_tokenizer(REPOSITORY)


@app.get("/generate")
async def complete(
    prompt: Annotated[str, Query(min_length=1, max_length=2000)], tokens: Annotated[int, Query(ge=1)] = 40
) -> StreamingResponse:
    ids = tokenizer.encode(prompt).ids
    if len(ids) + tokens > LONGEST:
        raise HTTPException(422, f"the prompt has {len(ids)} tokens, and a text may have {LONGEST} in all")

    async def events() -> AsyncIterator[str]:
        unshown: list[int] = []
        async with aclosing(generate(decoder, ids, tokens)) as generated:
            async for token in generated:
                if token == END:
                    return
                unshown.append(token)
                text = tokenizer.decode(unshown)
                if text.endswith("\N{REPLACEMENT CHARACTER}"):  # the token ends in the middle of a character
                    text = ""
                else:
                    unshown.clear()
                yield f"data: {json.dumps({'token': token, 'text': text})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
