"""A session's `run` as three stages. Every run of a session goes through them, from a caller or from a task."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpupool.batching.merging import cut
from gpupool.protocol.messages import Overlap
from gpupool.values.payloads import Merged, is_plain
from gpupool.worker.onnx.engine import Engine
from gpupool.worker.onnx.feeds import prepare_feed
from gpupool.worker.onnx.merging import Batch, Feed, Merger, Outputs, by_call
from gpupool.worker.stages import Stages


class _Call(NamedTuple):
    names: Sequence[str]
    feed: Feed
    run_options: Any = None
    bucket: Batch | None = None  # what runs in its place


class Runs(Stages):
    def __init__(
        self, engine: Engine, merger: Merger | None, lock: AbstractContextManager[Any], is_staged: bool
    ) -> None:
        """With `is_staged`, inputs and outputs lie in the engine's staging, so nobody may keep them."""
        self.overlap = Overlap(engine.runs_at_once, engine.device != "cpu")
        self.verdict = None if merger is None else merger.verdict
        self._engine = engine
        self._merger = merger
        self._lock = lock
        self._is_staged = is_staged
        self._empty = engine.empty if is_staged else np.empty
        self._stage: Callable[[Feed], Feed] = engine.stage if is_staged else dict

    def names(self, output_names: Sequence[str] | None) -> list[str]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        return list(output_names or self._engine.output_types)

    def prepare(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> _Call:
        names, feed = self.names(output_names), prepare_feed(input_feed, self._engine.input_types)
        if (
            self._merger is not None
            and run_options is None
            and (bucket := self._merger.fill_bucket(names, feed, self._empty))
        ):
            return _Call(names, feed, None, bucket)
        return _Call(names, self._stage(feed), run_options)

    def prepare_batch(self, calls: list[Any] | Merged) -> Batch | list[_Call]:
        merger, types = self._merger, self._engine.input_types
        assert merger is not None
        if isinstance(calls, Merged):
            names, feed = (
                self.names(calls.output_names),
                prepare_feed(dict(zip(calls.names, calls.arrays, strict=True)), types),
            )
            if batch := merger.adopt(names, feed, calls, self._stage, self._empty):
                return batch
            return [self.prepare(names, dict(zip(calls.names, arrays, strict=True))) for arrays in cut(calls)]
        names, feeds = self.names(calls[0][0]), [prepare_feed(feed, types) for _, feed in calls]
        return merger.merge(names, feeds, self._empty) or [self.prepare(names, feed) for feed in feeds]

    def run(self, prepared: _Call | Batch | list[_Call], restart_clock: Callable[[], object]) -> Any:
        if isinstance(prepared, list):
            return [self.run(call, restart_clock) for call in prepared]
        merger, run_model = self._merger, partial(self._run_model, restart_clock)
        if isinstance(prepared, Batch):
            assert merger is not None
            return merger.run(prepared, run_model)
        if merger is None or prepared.run_options is not None:
            return run_model(prepared.names, prepared.feed, prepared.run_options)
        if prepared.bucket is None:
            return merger.run_call(prepared.names, prepared.feed, run_model)
        (outputs,) = by_call(merger.run(prepared.bucket, run_model))
        return outputs if self._is_staged else [output.copy() for output in outputs]

    def finish(self, ran: Any) -> Any:
        """Outputs stay merged if they can travel so, and then each caller cuts out its own."""
        return cut(ran) if isinstance(ran, Merged) and not all(map(is_plain, ran.arrays)) else ran

    def _run_model(
        self, restart_clock: Callable[[], object], names: Sequence[str], feed: Feed, run_options: Any = None
    ) -> Outputs:
        with self._lock:
            restart_clock()
            return self._engine.run(names, feed, run_options, staged=self._is_staged)
