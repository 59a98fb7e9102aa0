"""Batches a list of feeds for `session.map` in the session's own worker, where no coordinator sees them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupool.batching.layout import Layout
from gpupool.batching.packing import Cost
from gpupool.protocol.messages import Trait
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.merging import Feed, Merger

_WINDOW_BYTES = 256 << 20  # of results that may wait for their turn
_UNKNOWN = 0  # the length of a feed that cannot merge

Result = list[Any] | Exception


class _Entry(NamedTuple):
    length: int
    position: int
    rows: int
    feed: Feed


class LocalBatches:
    def __init__(
        self, merger: Merger, layout: Layout, max_batch: int, prepare: Callable[[Mapping[str, Any]], Feed]
    ) -> None:
        self._merger = merger
        self._layout = layout
        self._max_batch = max_batch
        self._prepare = prepare
        self._cost = Cost()
        self._result_bytes = 0.0  # of the larger recent ones

    def map(self, names: Sequence[str], feeds: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        """In order. A batch runs only when the first of its results is asked for."""
        start = 0
        while start < len(feeds):
            size = max(int(_WINDOW_BYTES / self._result_bytes) if self._result_bytes else 0, self._max_batch)
            yield from self._map_window(names, feeds[start : start + size])
            start += size

    def _map_window(self, names: Sequence[str], feeds: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        results: dict[int, Result] = {}
        groups: defaultdict[object, list[_Entry]] = defaultdict(list)
        traits: dict[object, Trait | None] = {}
        for position, given in enumerate(feeds):
            try:
                feed = self._prepare(given)
            except Exception as error:
                results[position] = error
                continue
            key, rows, length = self._trait(names, feed, traits) or ((position,), 1, _UNKNOWN)
            groups[key].append(_Entry(length, position, rows, feed))
        batches = [batch for group in groups.values() for batch in self._cut(sorted(group))]
        batch_of = {entry.position: batch for batch in batches for entry in batch}
        held = 0
        for position in range(len(feeds)):
            if position not in results:
                # Results may turn out larger than those before. Then nothing more is run ahead of its turn.
                last = position if held > _WINDOW_BYTES else len(feeds)
                batch = [entry for entry in batch_of[position] if position <= entry.position <= last]
                for entry, result in zip(batch, self._run(names, batch), strict=True):
                    results[entry.position], held = result, held + _size(result)
            held -= _size(results[position])
            yield results.pop(position)

    def _trait(self, names: Sequence[str], feed: Feed, known: dict[object, Trait | None]) -> Trait | None:
        """With no shared input it follows from shapes and dtypes, and a list has few of those."""
        if self._layout.shared or set(map(type, feed.values())) != {np.ndarray}:
            return self._layout.trait(names, feed)
        form = tuple([(name, each.dtype, each.shape) for name, each in feed.items()])
        if form not in known:
            known[form] = self._layout.trait(names, feed)
        return known[form]

    def _cut(self, entries: list[_Entry]) -> Iterator[list[_Entry]]:
        """From the shortest up, a batch grows for as long as padding costs less than another batch would."""
        batch: list[_Entry] = []
        rows = cells = 0
        for entry in entries:
            padding = rows * entry.length - cells
            if batch and (rows + entry.rows > self._max_batch or padding > self._cost.padding_budget):
                yield batch
                batch, rows, cells = [], 0, 0
            batch.append(entry)
            rows, cells = rows + entry.rows, cells + entry.rows * entry.length
        yield batch

    def _run(self, names: Sequence[str], batch: list[_Entry]) -> list[Result]:
        """A batch that raises is halved until the bad feed fails alone."""
        started = time.monotonic()
        try:
            if len(batch) == 1:
                results = [self._merger.run_alone(names, batch[0].feed)]
            else:
                merged = self._merger.run_together(names, [entry.feed for entry in batch])
                results = [list(map(np.array, outputs)) for outputs in merged]  # a view would keep the whole batch
        except Exception as error:
            if broke_device(error):
                raise
            middle = len(batch) // 2
            return self._run(names, batch[:middle]) + self._run(names, batch[middle:]) if middle else [error]
        if batch[-1].length != _UNKNOWN and (rows := sum(entry.rows for entry in batch)) <= self._max_batch:
            self._cost.observe(rows * batch[-1].length, time.monotonic() - started)
        self._result_bytes = max(_size(results[-1]), 0.99 * self._result_bytes, 1)
        return list(results)


def _size(result: Result) -> int:
    return 0 if isinstance(result, Exception) else sum(getattr(output, "nbytes", 0) for output in result)
