"""Batches a list of feeds for `session.map` in the session's own worker, where no coordinator sees them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpupool.batching import packing
from gpupool.batching.layout import Forms
from gpupool.protocol.messages import BatchKey
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.feeds import prepare_feed
from gpupool.worker.onnx.merging import Feed, by_call
from gpupool.worker.onnx.runs import Runs

Result = list[Any] | Exception


class LocalBatches:
    def __init__(self, runs: Runs, forms: Forms, max_batch: int, input_types: Mapping[str, str]) -> None:
        self._runs = runs
        self._forms = forms
        self._max_batch = max_batch
        self._input_types = input_types
        self._cost = packing.Cost()
        self._result_size = packing.ResultSize()

    def map(self, names: Sequence[str], feeds: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        """In order. A batch runs only when the first of its results is asked for."""
        start = 0
        while start < len(feeds):
            size = max(self._result_size.most_held, self._max_batch)
            yield from self._map_window(names, feeds[start : start + size])
            start += size

    def _map_window(self, names: Sequence[str], given: Sequence[Mapping[str, Any]]) -> Iterator[Result]:
        results: dict[int, Result] = {}
        feeds: dict[int, Feed] = {}
        keys: dict[int, BatchKey] = {}
        for position, each in enumerate(given):
            try:
                feeds[position] = prepare_feed(each, self._input_types)
            except Exception as error:
                results[position] = error
                continue
            if (form := self._forms.of(names, feeds[position])) and form.key.rows <= self._max_batch:
                keys[position] = form.key
        batches = packing.pack_all(keys, self._max_batch, self._cost.padding_budget)
        batch_of = {position: batch for batch in batches for position in batch}
        held = 0
        for position in range(len(given)):
            if position not in results:
                # Results may turn out larger than those before. Then nothing more is run ahead of its turn.
                last = position if held > packing.HELD_BYTES else len(given)
                batch = [other for other in batch_of.get(position, [position]) if position <= other <= last]
                started = time.monotonic()
                results.update(zip(batch, self._run(names, [feeds[other] for other in batch]), strict=True))
                if position in keys:
                    self._cost.observe(packing.size_of([keys[n] for n in batch]).cells, time.monotonic() - started)
                self._result_size.observe(_size(results[batch[-1]]))
                held += sum(_size(results[other]) for other in batch)
            held -= _size(results[position])
            yield results.pop(position)

    def _run(self, names: Sequence[str], feeds: list[Feed]) -> list[Result]:
        runs = self._runs
        try:
            if len(feeds) == 1:
                return [runs.run(runs.prepare(names, feeds[0]), int)]
            ran = runs.run(runs.prepare_batch([(names, feed) for feed in feeds]), int)
            return [[output.copy() for output in outputs] for outputs in by_call(ran)]  # a view would keep the batch
        except Exception as error:
            if broke_device(error):
                raise
            return (
                [error]
                if len(feeds) == 1
                else [each for half in packing.halves(feeds) for each in self._run(names, half)]
            )


def _size(result: Result) -> int:
    return 0 if isinstance(result, Exception) else sum(getattr(output, "nbytes", 0) for output in result)
