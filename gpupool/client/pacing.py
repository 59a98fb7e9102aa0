"""How large a map's chunks are, and how far it reads ahead, from how its items have run so far. No I/O."""

from dataclasses import dataclass, field

from gpupool.protocol.messages import MAX_CHUNK, Trait

# Long enough to hide a round trip; short enough for even shares, prompt results and fair turns.
_TARGET_SECONDS = 0.01
_CHUNK_BYTES = 4 << 20
_FIXED_CHUNK_BYTES = 64 << 20
_MESSAGE_BYTES = 1 << 20
_GROWTH = 8

_CHUNKS_PER_WORKER = 3  # running, staged, and on its way
_ITEMS_PER_WORKER = 16  # read-ahead that lets the others carry on past one slow item
_BATCHES_AHEAD = 32
_MOST_SUPPLY = 8192
_HELD_BYTES = 256 << 20


@dataclass(slots=True)
class Chunk:
    """The last items read, encoded but not sent."""

    items: list[bytes] = field(default_factory=list)
    traits: list[Trait | None] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    message_bytes: int = 0
    stored_bytes: int = 0


@dataclass(slots=True)
class Flow:
    """Where a map's items are."""

    is_lazy: bool  # its reader sets the pace
    read: int = 0
    taken: int = 0
    unsent: Chunk = field(default_factory=Chunk)
    calls: dict[int, int] = field(default_factory=dict)  # how many outcomes each chunk still owes
    call_bytes: dict[int, int] = field(default_factory=dict)
    held_bytes: int = 0  # of outcomes that nobody has taken


class Pacing:
    """For items that run one by one."""

    def __init__(self, flow: Flow, workers: int, max_pending: int, total: int | None, chunksize: int | None) -> None:
        self._flow = flow
        self._workers = workers
        self._most_calls = min(_CHUNKS_PER_WORKER * workers, workers + max_pending)
        self._total = total
        self._chunksize = chunksize
        self._size = 1

    def observe(self, items: int, seconds: float, result_bytes: int) -> None:
        by_time = _TARGET_SECONDS * items / seconds
        by_bytes = _CHUNK_BYTES * items / max(result_bytes, 1)
        self._size = max(1, int(min(by_time, by_bytes, max(self._size, _GROWTH * items), MAX_CHUNK)))

    def lacking(self) -> int:
        """How many more items the unsent chunk should wait for."""
        flow, chunk = self._flow, self._flow.unsent
        count = len(chunk.items)
        most_stored = _CHUNK_BYTES if self._chunksize is None else _FIXED_CHUNK_BYTES
        if chunk.message_bytes >= _MESSAGE_BYTES or chunk.stored_bytes >= most_stored:
            return 0
        if self._chunksize is not None:
            return min(-flow.read % self._chunksize, MAX_CHUNK - count)
        return 0 if len(flow.calls) < self._workers else max(self._next_size(count) - count, 0)

    def room(self) -> int:
        """How many more items may be read now."""
        flow = self._flow
        ahead = flow.read - flow.taken
        if len(flow.calls) >= self._most_calls:
            return 0
        if not flow.is_lazy or (flow.unsent.items and self._chunksize is not None):
            return MAX_CHUNK
        if flow.held_bytes >= _HELD_BYTES:
            return int(not ahead)
        if self._chunksize is not None:
            window = self._most_calls * self._chunksize
        else:  # it grows with what has been taken, so a reader that stops early wastes little
            window = min(self._most_calls * self._size, flow.taken)
        return max(max(window, _ITEMS_PER_WORKER * self._workers) - ahead, 0)

    def _next_size(self, count: int) -> int:
        """Chunks shrink towards the end, so that the workers finish together."""
        if self._total is None or (remaining := self._total - self._flow.read + count) <= 0:
            return self._size
        return min(self._size, -(-remaining // (2 * self._workers)))


class BatchPacing:
    """Batches are formed from what waits at the coordinator. The more waits, the closer their lengths."""

    def __init__(self, flow: Flow, workers: int, max_batch: int) -> None:
        self._flow = flow
        self._workers = workers
        self._most = min(max_batch * (_BATCHES_AHEAD + 2 * workers), _MOST_SUPPLY)
        self._supply = self._least = min(max_batch * workers, _MOST_SUPPLY)  # until results' sizes are known
        self._result_bytes = 1.0  # of the larger recent ones

    def observe(self, items: int, seconds: float, result_bytes: int) -> None:
        self._result_bytes = max(result_bytes / items, 0.99 * self._result_bytes)
        self._supply = min(max(int(_HELD_BYTES / self._result_bytes), self._least), self._most)

    def lacking(self) -> int:
        chunk = self._flow.unsent
        is_bulky = chunk.message_bytes >= _MESSAGE_BYTES or chunk.stored_bytes >= _CHUNK_BYTES
        return 0 if is_bulky or len(self._flow.calls) < self._workers else max(self._supply // 8 - len(chunk.items), 0)

    def room(self) -> int:
        flow = self._flow
        ahead, is_filling = flow.read - flow.taken, bool(flow.unsent.items)
        held = flow.held_bytes * flow.is_lazy + (0 if is_filling else sum(flow.call_bytes.values()))
        # It is topped up in large steps, and not by an item at a time as each is taken.
        limit = self._supply if is_filling else self._supply * 7 // 8
        room = limit - (ahead if flow.is_lazy else sum(flow.calls.values())) if held < _HELD_BYTES else 0
        return max(room, int(not ahead))
