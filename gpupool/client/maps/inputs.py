"""Reads a map's input. Each item is encoded as soon as it is read, as the input may reuse one array for all items.

The feeder runs this, or the owner if the input is in memory. The owner sets the limits, and collects the entries.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, groupby, islice
from typing import Any

from msgspec import Struct

from gpupool.batching.layout import Form
from gpupool.client.calls.encoding import Encoder
from gpupool.protocol.messages import BatchKey
from gpupool.values.payloads import encode_small, encode_while_small
from gpupool.values.script import Copies
from gpupool.values.segment import SegmentWriter

_MOST_SMALL_ITEMS = 1024  # that are encoded in one go
_BYTES_PER_READ = 1 << 20  # after which `read` returns, so that the owner can update the credit


class Entry(Struct):
    """An item that has been read, or several consecutive ones that are small."""

    position: int  # in the input
    payloads: list[bytes]
    slots: list[int]
    size: int  # in bytes
    count: int = 1
    key: BatchKey | None = None  # if it may join a batch
    feed: Any = None  # in place of a payload: a session's feed that is yet to be merged
    form: Form | None = None  # of that feed


class Preludes(Struct):
    """The function or definitions that the items from `position` on may need."""

    position: int
    payloads: list[bytes]
    slots: list[int]


class Unsendable(Struct):
    """An item that could not be encoded."""

    position: int
    error: Exception


class Input:
    """A map's input, and the entries that have been read from it and not yet collected."""

    def __init__(
        self,
        items: Iterable[Any],
        encoder: Encoder,
        segment: SegmentWriter,
        wrap: Callable[[Any], Any] | None = None,
        is_batched: bool = False,
    ) -> None:
        """`wrap` turns an item into what is sent."""
        self.total = len(items) if isinstance(items, Sized) else None
        self.is_in_memory = type(items) in (list, tuple, range, Copies)  # so it never blocks, and reuses no array
        self._items = iter(items)
        self._encoder = encoder
        self._segment = segment
        self._wrap = wrap
        self.has_small_items = wrap is None and not is_batched  # every item so far has been a small scalar
        self._fresh: list[bytes | Entry | Preludes | Unsendable] = []  # not yet collected; `bytes` is a small item
        self._small_count = 0  # of the small items collected

        self.count = 0  # of the items read
        self.size = 0  # their bytes
        self.has_ended = False
        self.error: BaseException | None = None  # what the input has raised, if anything

        # The owner sets these.
        self.most_count = self.most_size = 0
        self.goal = 0  # the `count` at which the owner has something to send

    def has_room(self) -> bool:
        return self.count < self.most_count and self.size < self.most_size and not self.has_ended

    def end(self, error: BaseException | None = None) -> None:
        self.error, self.has_ended, self.goal = error, True, 0

    def read(self) -> None:
        """Reads up to the goal, or fewer items if they are large. `has_room()` must be true."""
        enough = min(self.size + _BYTES_PER_READ, self.most_size)
        if self.is_in_memory and self.has_small_items and self._read_small_items() and self.count != self.total:
            return  # after the last item, the loop below finds the end
        try:
            for item in self._items:
                if self.has_small_items and (payload := encode_small(item)):
                    self._fresh.append(payload)
                    self.size += len(payload)
                else:
                    self.has_small_items = False
                    self._add(item)
                del item
                self.count += 1
                if self.count >= self.goal or self.size >= enough:
                    return
        except Exception as error:
            self.end(error)
        else:
            self.end()

    def _read_small_items(self) -> bool:
        """Reads several items in one go, and returns whether any were small."""
        items = list(islice(self._items, min(max(self.goal - self.count, 1), _MOST_SMALL_ITEMS)))
        payloads = encode_while_small(items)
        self._fresh += payloads
        self.size += sum(map(len, payloads))
        self.count += len(payloads)
        if len(payloads) < len(items):
            self.has_small_items = False
            self._items = chain(items[len(payloads) :], self._items)
        return bool(payloads)

    def _add(self, item: Any) -> None:
        try:
            entry = self.encode(item)
        except Exception as error:
            self._fresh.append(Unsendable(self.count, error))
        else:
            self._fresh.append(entry)
            self.size += entry.size

    def encode(self, item: Any) -> Entry:
        """Encodes an item, after any preludes that it needs. If that fails, no slot stays taken."""
        slots: list[int] = []
        try:
            payload, key = self._encoder.item(item if self._wrap is None else self._wrap(item), slots)
            size = len(payload) + self.add_preludes()
        except BaseException:
            self._segment.free(slots)
            raise
        if slots:
            size += self._segment.size_of(slots)
        return Entry(self.count, [payload], slots, size, 1, key)

    def add_preludes(self) -> int:
        """Adds any new preludes that the items so far need. Returns the bytes that those take in a message."""
        slots: list[int] = []
        try:
            if not (payloads := self._encoder.preludes(slots)):
                return 0
        except BaseException:
            self._segment.free(slots)
            raise
        self._fresh.append(Preludes(self.count, payloads, slots))
        return sum(map(len, payloads))

    def collect(self) -> Iterator[Entry | Preludes | Unsendable]:
        """Yields what has been read since the last call. Consecutive small items become one entry."""
        fresh = self._fresh[:]
        del self._fresh[: len(fresh)]
        for kind, group in groupby(fresh, type):
            entries: list[Any] = list(group)
            if kind is bytes:  # small items come before all others, so their count is their position
                entries = [Entry(self._small_count, entries, [], sum(map(len, entries)), len(entries))]
                self._small_count += entries[0].count
            yield from entries

    def discard(self) -> None:
        """Frees the slots of entries that will never be collected. The feeder and the owner may both do so at once."""
        for entry in self._fresh[:]:
            if isinstance(entry, Entry | Preludes):
                self._segment.free(entry.slots)
