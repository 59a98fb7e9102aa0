"""Batches a list of feeds for `session.map` in the session's own worker, where no coordinator sees them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpupool import context
from gpupool.batching import packing
from gpupool.batching.layout import Form
from gpupool.batching.merging import cut_copies
from gpupool.protocol.messages import BatchKey, Verdict
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.merger import Merger, by_call
from gpupool.worker.onnx.runs import Runs, prepare_feed

Call = tuple[dict[str, Any], Form | None]  # a prepared feed, and its form
Result = list[Any] | Exception


class LocalBatches:
    """Packs a list of feeds a window at a time, by the same rules as a caller's map."""

    def __init__(self, runs: Runs, merger: Merger, input_types: Mapping[str, str]) -> None:
        self._runs = runs
        self._forms = merger.forms
        self._max_batch = merger.max_batch
        self._input_types = input_types
        self._cost = packing.Cost()
        self._limit = packing.RowLimit()
        self._result_bytes = 0.0  # of the largest recent result, or 0 before the first

    def map(self, names: Sequence[str], feeds: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        """Yields each feed's outputs or error, in order. A batch runs only when its first result is asked for."""
        start = 0
        while start < len(feeds):
            most_held = int(packing.HELD_BYTES / self._result_bytes) if self._result_bytes else 0
            size = max(most_held, self._max_batch)
            yield from self._map_window(names, feeds[start : start + size])
            start += size

    def _map_window(self, names: Sequence[str], given: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        """Packs all of a window's feeds into batches first, and then runs each batch when the reader reaches it."""
        results: dict[int, Result] = {}  # by position, as are the next two
        calls: dict[int, Call] = {}
        keys: dict[int, BatchKey] = {}  # of the calls that can merge
        for position, feed in enumerate(given):
            try:
                feed = prepare_feed(feed, self._input_types)
            except Exception as error:
                results[position] = error
                continue
            form = self._forms.of(names, feed)
            calls[position] = feed, form
            if form is not None and form.key.rows <= self._max_batch:
                keys[position] = form.key
        batches = packing.pack_all(keys, self._max_batch, self._cost.padding_budget)
        batch_of = {position: batch for batch in batches for position in batch}
        sizes, held = [0] * len(given), 0  # the bytes of each result, and of all that the reader has yet to reach
        for position in range(len(given)):
            if position not in results:
                batch = [other for other in batch_of.get(position, [position]) if other >= position]
                if held > packing.HELD_BYTES:  # the results are larger than earlier ones, so none runs ahead any more
                    batch = [position]
                started = time.monotonic()
                ran = self._run(names, [calls[other] for other in batch])
                if position in keys:
                    self._cost.observe(packing.size_of([keys[n] for n in batch]).cells, time.monotonic() - started)
                # A batch is sorted by length, so its last result is taken as the size of each.
                longest = next((outputs for outputs in reversed(ran) if isinstance(outputs, list)), [])
                size = sum(getattr(output, "nbytes", 0) for output in longest)
                self._result_bytes = max(size, 0.99 * self._result_bytes, 1)
                held += size * len(batch)
                for other, result in zip(batch, ran, strict=True):
                    results[other], sizes[other] = result, size
            held -= sizes[position]
            yield results.pop(position)

    def _run(self, names: Sequence[str], calls: list[Call]) -> list[Result]:
        """Runs calls as one batch. If that fails it is halved, until the bad call fails alone."""
        rows = sum(form.key.rows for _, form in calls if form)
        failure = None
        if len(calls) == 1 or rows <= self._limit.rows:
            try:
                batches = self._runs.batches(names, [feed for feed, _ in calls], [form for _, form in calls])
                ran = self._runs.run(batches)
                self._limit.note_success()
                return list(by_call(ran, cut_copies))
            except Exception as error:
                if broke_device(error):
                    raise
                if len(calls) == 1:
                    return [error]
                failure = f"{type(error).__name__}: {error}"
        results = [result for half in packing.halves(calls) for result in self._run(names, half)]
        # The size is to blame if both halves succeed, and neither has lowered the limit already.
        is_size_to_blame = rows <= self._limit.rows and not any(isinstance(each, Exception) for each in results)
        if failure and is_size_to_blame:
            context.report(Verdict(too_large=1))
            if warning := self._limit.lower(rows, failure):
                context.warn(warning)
        return results
