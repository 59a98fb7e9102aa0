"""Chooses chunk sizes for a map that was given none, from how its items have run so far."""

from gpupool.wire.messages import MAX_CHUNK

# Long enough to hide a round trip; short enough for even shares, prompt results and fair turns.
_TARGET_SECONDS = 0.01
CHUNK_BYTES = 4 << 20
_GROWTH = 8


class ChunkSizer:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.size = 1

    def observe(self, items: int, seconds: float, result_bytes: int) -> None:
        by_time = _TARGET_SECONDS * items / seconds
        by_bytes = CHUNK_BYTES * items / max(result_bytes, 1)
        self.size = max(1, int(min(by_time, by_bytes, max(self.size, _GROWTH * items), MAX_CHUNK)))

    def next_size(self, remaining: int | None) -> int:
        """Chunks shrink towards the end, so that the workers finish together."""
        if remaining is None or remaining <= 0:
            return self.size
        return min(self.size, -(-remaining // (2 * self._workers)))
