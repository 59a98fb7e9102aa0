"""How large a map's chunks are, and how far it reads ahead, from how its items have run so far."""

from dataclasses import dataclass, field

from gpupool.batching.packing import HELD_BYTES, ResultSize
from gpupool.protocol.host import ALWAYS_FITS, memory_share
from gpupool.protocol.messages import LOAN_SLICE, MAX_CHUNK, Resume

# Long enough to hide a round trip; short enough for even shares, prompt results and fair turns.
_TARGET_SECONDS = 0.01
_CHUNK_BYTES = 4 << 20
_FIXED_CHUNK_BYTES = 64 << 20
_MESSAGE_BYTES = 1 << 20
_GROWTH = 8  # how many times as large as the last a chunk may be

_HELD_PER_WORKER = 4  # items or slices, however large, if memory allows: fewer would leave workers idle
_FADING = 0.8  # what is left of the largest size seen, after each new one

_CHUNKS_PER_WORKER = 3  # running, staged, and on its way
_CHUNKS_PER_SESSION = 5  # and one being finished, and one being prepared
_ITEMS_PER_WORKER = 16  # read-ahead that lets the others carry on past one slow item
_WINDOW_BATCHES = 32
_WINDOWS_AHEAD = 3  # being taken, running, and being read
_WINDOWS_HELD = 8  # windows' results fill HELD_BYTES; larger ones would leave the CPU's cache before they were taken
_MOST_SUPPLY = 8192  # items that a batched map reads ahead


@dataclass(slots=True)
class Chunk:
    """The last items read, encoded but not sent."""

    items: list[bytes] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    message_bytes: int = 0
    stored_bytes: int = 0


@dataclass(slots=True)
class Flow:
    """Counts where a map's items are, from read to taken."""

    is_lazy: bool  # its reader sets the pace
    read: int = 0  # from the input
    taken: int = 0  # by the reader
    unsent: Chunk = field(default_factory=Chunk)
    calls: dict[int, int] = field(default_factory=dict)  # how many outcomes each chunk still owes
    held_bytes: int = 0  # of outcomes that nobody has taken
    aside: int = 0  # how many of the owed items the coordinator has set aside; it may be too high, never too low


class Budget:
    """The bytes that a map may take up: its unread results, and the arguments and results of the items under way.

    An item is what the coordinator sees as one, so a whole batch counts as one.
    """

    def __init__(self, flow: Flow, workers: int) -> None:
        self._flow = flow
        self._workers = workers
        self.argument_bytes = 0.0  # of the larger of the recent items
        self.result_bytes = 1.0

    def observe_arguments(self, size: float) -> None:
        self.argument_bytes = max(size, _FADING * self.argument_bytes)

    def observe_results(self, size: float) -> None:
        self.result_bytes = max(size, _FADING * self.result_bytes, 1)

    def left(self, wanted: float) -> float:
        """How many of the `wanted` bytes fit beside the unread results."""
        held = self._flow.held_bytes * self._flow.is_lazy
        if held + wanted <= ALWAYS_FITS:
            return wanted
        each = max(self.argument_bytes + self.result_bytes, LOAN_SLICE)
        usual = max(HELD_BYTES, _HELD_PER_WORKER * self._workers * each)
        return min(wanted, min(usual, memory_share(held)) - held)

    def spare(self, under_way: int, is_awaited: bool) -> int:
        """How many more items may begin. One always may if none is under way and the reader has nothing else."""
        each = self.argument_bytes + self.result_bytes
        fitting = int(self.left((under_way + MAX_CHUNK) * each) / each)
        return max(fitting - under_way, int(not under_way and (is_awaited or not self._flow.is_lazy)))

    def resumption(self, map_id: int, is_awaited: bool) -> Resume | None:
        """Gives the request for those of the items set aside that now fit. Whoever sends it takes them off `aside`."""
        flow = self._flow
        owed = sum(flow.calls.values())
        flow.aside = min(flow.aside, owed)  # the others have failed or been cancelled
        items = min(self.spare(owed - flow.aside, is_awaited), flow.aside)
        at_once = min(_CHUNK_BYTES / self.result_bytes, items / self._workers)
        return Resume(map_id, items, max(int(at_once), 1)) if items else None


class Pacing:
    """Paces a map whose items run one by one."""

    def __init__(
        self, flow: Flow, workers: int, max_pending: int, total: int | None, chunksize: int | None, is_session: bool
    ) -> None:
        self._flow = flow
        self._workers = workers
        self._most_calls = min(
            (_CHUNKS_PER_SESSION if is_session else _CHUNKS_PER_WORKER) * workers, workers + max_pending
        )
        self._total = total
        self._chunksize = chunksize
        self._size = 1
        self.budget = Budget(flow, workers)

    def observe(self, items: int, seconds: float, result_bytes: int) -> None:
        """Learns from `items` that have ended how large the next chunks should be."""
        self.budget.observe_results(result_bytes / items)
        by_time = _TARGET_SECONDS * items / seconds
        by_bytes = _CHUNK_BYTES * items / max(result_bytes, 1)
        self._size = max(1, int(min(by_time, by_bytes, max(self._size, _GROWTH * items), MAX_CHUNK)))

    def lacking(self) -> int:
        """How many more items the unsent chunk should wait for."""
        flow, chunk = self._flow, self._flow.unsent
        count = len(chunk.items)
        if count == 1 or chunk.stored_bytes >= _CHUNK_BYTES:
            self.budget.observe_arguments((chunk.message_bytes + chunk.stored_bytes) / count)
        most_stored = _CHUNK_BYTES if self._chunksize is None else _FIXED_CHUNK_BYTES
        if chunk.message_bytes >= _MESSAGE_BYTES or chunk.stored_bytes >= most_stored:
            return 0
        if self._chunksize is not None:
            most = min(MAX_CHUNK, int(LOAN_SLICE / self.budget.result_bytes))
            return min(-flow.read % self._chunksize, max(most - count, 0))
        return 0 if len(flow.calls) < self._workers else max(self._next_size(count) - count, 0)

    def room(self) -> int:
        """How many more items may be read now."""
        flow = self._flow
        ahead = flow.read - flow.taken
        if len(flow.calls) >= self._most_calls:
            return 0
        if flow.unsent.items and self._chunksize is not None:
            return MAX_CHUNK
        if flow.aside:
            return 0
        # A chunk that has been begun may be filled, as its own bytes are bounded.
        spare = MAX_CHUNK if flow.unsent.items else self.budget.spare(sum(flow.calls.values()), is_awaited=not ahead)
        if not flow.is_lazy:
            return spare
        if self._chunksize is not None:
            window = self._most_calls * self._chunksize
        else:  # it grows with what has been taken, so a reader that stops early wastes little
            window = min(self._most_calls * self._size, flow.taken)
        return min(max(max(window, _ITEMS_PER_WORKER * self._workers) - ahead, 0), spare)

    def _next_size(self, count: int) -> int:
        """Gives the next chunk's size. Chunks shrink towards the end, so that the workers finish together."""
        if self._total is None or (remaining := self._total - self._flow.read + count) <= 0:
            return self._size
        return min(self._size, -(-remaining // (2 * self._workers)))


class BatchPacing:
    """Paces a map that packs its own batches. The larger a window, the closer the lengths in each of its batches."""

    def __init__(self, flow: Flow, budget: Budget, workers: int, max_batch: int) -> None:
        self.unanswered = 0  # items that have been read
        self.unanswered_bytes = 0
        self._flow = flow
        self._budget = budget
        self._max_batch = max_batch
        self._result_size = ResultSize()
        self._most = min(max_batch * (_WINDOWS_AHEAD * _WINDOW_BATCHES + 2 * workers), _MOST_SUPPLY)
        self._supply = self._least = min(max_batch * workers, _MOST_SUPPLY)  # until results' sizes are known
        self._window = min(max_batch, self._supply)

    def observe(self, result_bytes: float) -> None:
        self._result_size.observe(result_bytes)
        self._supply = min(max(self._result_size.most_held, self._least), self._most)
        items = min(self._supply // _WINDOWS_AHEAD, self._result_size.most_held // _WINDOWS_HELD)
        batches = min(items // self._max_batch, _WINDOW_BATCHES)
        self._window = min(max(batches, 1) * self._max_batch, self._supply)

    def is_full(self, items: int, rows: int, size: int) -> bool:
        """Whether the window should close. One that is large in bytes ends with a whole batch if it can."""
        return items >= self._window or size >= (_FIXED_CHUNK_BYTES if rows % self._max_batch else _CHUNK_BYTES)

    def has_room(self) -> bool:
        """Whether another window may be begun."""
        flow = self._flow
        ahead = flow.read - flow.taken if flow.is_lazy else self.unanswered
        if not ahead or ahead + self._window > self._supply or flow.aside:
            return not ahead
        return self._budget.left(self.unanswered_bytes + 1) > self.unanswered_bytes

    def may_send(self, is_awaited: bool) -> bool:
        """Whether the results of one more call would fit."""
        return not self._flow.aside and self._budget.spare(len(self._flow.calls), is_awaited) > 0
