"""Merges calls to a session into one run, and cuts the outputs apart again.

Named dimensions say how, but not whether rows affect each other. So the first merged batch and the first
padded one are compared with the same calls run alone, and later one call now and then. If they differ, calls
run singly from then on.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpupool import context
from gpupool.batching.layout import Layout
from gpupool.batching.options import Batching
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.comparing import difference

Feed = dict[str, Any]
Kind = tuple[tuple[str, ...], bool]
Run = Callable[[Sequence[str], Feed], list[Any]]

_SPOT_CHECK_EVERY = 32
_OUT_OF_MEMORY = re.compile("out of memory|failed to allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE)


class Merger:
    def __init__(self, run: Run, layout: Layout, batching: Batching, on_cpu: bool) -> None:
        self._run_model = run
        self._layout = layout
        self._batching = batching
        self._on_cpu = on_cpu
        # By output names, and whether padded: the most padding that has proved harmless.
        self._trusted: dict[Kind, float] = {}
        self._batches = 0
        self.refusal: str | None = None  # why calls now run singly
        self._restart_clock: Callable[[], object] | None = None

    def run_together(
        self, names: Sequence[str], feeds: list[Feed], restart_clock: Callable[[], object] | None = None
    ) -> list[list[Any]]:
        """The feeds have equal keys, and no more than `max_batch` rows in all. Each run has its own `timeout`."""
        self._restart_clock = restart_clock
        try:
            return self._run_together(names, feeds)
        finally:
            self._restart_clock = None

    def _run(self, names: Sequence[str], feed: Feed) -> list[Any]:
        if self._restart_clock is not None:
            self._restart_clock()
        return self._run_model(names, feed)

    def _run_together(self, names: Sequence[str], feeds: list[Feed]) -> list[list[Any]]:
        if self.refusal is not None or len(feeds) == 1:
            return self._each_alone(names, feeds)
        sizes = [self._layout.padded_sizes(feed) or {} for feed in feeds]
        lengths = [math.prod(each.values()) for each in sizes]
        kind = tuple(names), any(each != sizes[0] for each in sizes)
        padding = max(lengths) / min(lengths) - 1
        if kind not in self._trusted:
            return self._check_all(kind, padding, feeds, sizes)
        results = self._merged(names, feeds, sizes)
        self._batches += 1
        # A little padding can hide in rounding what a lot would show, and some faults show only on some data.
        if padding > 2 * self._trusted[kind] or self._batches % _SPOT_CHECK_EVERY == 0:
            shortest = lengths.index(min(lengths))
            if not self._agree(kind, [results[shortest]], self._each_alone(names, [feeds[shortest]])):
                return self._each_alone(names, feeds)
            self._trusted[kind] = max(padding, self._trusted[kind])
        return results

    def run_alone(self, names: Sequence[str], feed: Feed) -> list[Any]:
        """A call with more rows than `max_batch` is split, and joined again."""
        most, layout = self._batching.max_batch, self._layout
        trait = None if self.refusal else layout.trait(names, feed)
        if trait is None or trait[1] <= most:
            return self._run(names, feed)
        if (tuple(names), False) not in self._trusted:  # rows that affect each other cannot be split either
            first, half = self._rows(feed, 0, 1), max(most // 2, 1)
            other = next((n for n in range(trait[1]) if self._differ([first, self._rows(feed, n, n + 1)])), 1)
            halves = [self._rows(feed, 0, half), self._rows(feed, other, other + half)]
            self._check_all((tuple(names), False), 0, halves, [layout.padded_sizes(feed) or {}] * 2)
            if self.refusal is not None:
                return self._run(names, feed)
        parts = [self._run(names, self._rows(feed, start, start + most)) for start in range(0, trait[1], most)]
        axes = [output.row_axis for name in names if (output := layout.outputs[name])]
        return [np.concatenate(pieces, axis) for axis, pieces in zip(axes, zip(*parts, strict=True), strict=True)]

    def _each_alone(self, names: Sequence[str], feeds: list[Feed]) -> list[list[Any]]:
        return [self._run(names, feed) for feed in feeds]

    def _check_all(self, kind: Kind, padding: float, feeds: list[Feed], sizes: list[dict[str, int]]) -> list[list[Any]]:
        alone = self._each_alone(kind[0], feeds)
        try:
            # Copies of one call would agree even if rows were mixed up, so they prove nothing.
            if self._agree(kind, self._merged(kind[0], feeds, sizes), alone) and self._differ(feeds):
                self._trusted[kind] = padding
        except Exception as error:
            if broke_device(error):
                raise
            if not _OUT_OF_MEMORY.search(str(error)):
                self._refuse(f"calls that ran alone failed as a batch: {error}")
        return alone

    def _agree(self, kind: Kind, merged: list[list[Any]], alone: list[list[Any]]) -> bool:
        for pair in zip(merged, alone, strict=True):
            if problem := difference(*pair, self._on_cpu):
                how = "padded" if kind[1] else "merged"
                self._refuse(f"a {how} batch did not match its calls run alone: {problem}")
                return False
        return True

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        context.warn(f"calls to a session will run singly from now on, as {reason}")

    def _differ(self, feeds: list[Feed]) -> bool:
        return any(not np.array_equal(feed[name], feeds[0][name]) for feed in feeds for name in self._layout.inputs)

    def _rows(self, feed: Feed, start: int, stop: int) -> Feed:
        return {name: array[start:stop] if name in self._layout.inputs else array for name, array in feed.items()}

    def _merged(self, names: Sequence[str], feeds: list[Feed], sizes: list[dict[str, int]]) -> list[list[Any]]:
        layout = self._layout
        batch = {name: feeds[0][name] for name in layout.shared}
        batch |= {name: self._stack(name, [feed[name] for feed in feeds]) for name in layout.inputs}
        counts = [len(feed[next(iter(layout.inputs))]) for feed in feeds]
        longest = {dimension: max(each[dimension] for each in sizes) for dimension in sizes[0]}
        results: list[list[Any]] = [[] for _ in feeds]
        for name, array in zip(names, self._run(names, batch), strict=True):
            output = layout.outputs[name]
            assert output is not None
            promised = {output.row_axis: sum(counts)} | {axis: longest[each] for axis, each in output.trimmed.items()}
            if any(array.shape[axis : axis + 1] != (size,) for axis, size in promised.items()):
                raise ValueError(f"output {name!r} has the shape {array.shape}, against its named dimensions")
            cut, start = [slice(None)] * array.ndim, 0
            for result, count, own in zip(results, counts, sizes, strict=True):
                cut[output.row_axis], start = slice(start, start + count), start + count
                for axis, dimension in output.trimmed.items():
                    cut[axis] = slice(own[dimension])
                result.append(array[tuple(cut)])
        return results

    def _stack(self, name: str, arrays: list[Any]) -> Any:
        if len({array.dtype for array in arrays}) > 1:  # a list has taken the model's dtype, and an array has not
            raise TypeError(f"the calls of a batch have different dtypes for {name!r}")
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) == 1:
            return np.concatenate(arrays)
        shape = sum(map(len, arrays)), *map(max, zip(*shapes, strict=True))
        stacked, start = np.full(shape, (self._batching.pad or {})[name], arrays[0].dtype), 0
        for array in arrays:
            stacked[start : start + len(array), *map(slice, array.shape[1:])] = array
            start += len(array)
        return stacked
