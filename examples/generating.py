"""One user's loop over a decoder that is loaded in a pool. Its steps merge with those of the other users."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

import gpupool


async def generate(decoder: Any, prompt: list[int], count: int) -> AsyncGenerator[int, None]:
    """Yields the `count` tokens that follow the prompt. The user's cache is freed when this ends or is closed."""
    user, read, tokens = uuid.uuid4().hex, 0, prompt
    with gpupool.pinned(decoder) as mine:  # every step goes to the worker that has this user's cache
        try:
            for _ in range(count):
                token = await gpupool.acall(mine.step, (user, read, tokens))
                yield token
                read, tokens = read + len(tokens), [token]
        finally:
            gpupool.submit(mine.forget, user)  # not awaited, as a task that was cancelled cannot wait
