"""Merges calls to a session into one run, and cuts the outputs apart again.

Named dimensions say how, but not whether rows affect each other. So the first merged batch and the first
padded one are compared with the same calls run alone. If they differ, calls run singly from then on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpupool.wire.batching import Batching
from gpupool.wire.layout import Layout
from gpupool.worker.comparing import difference

Feed = dict[str, Any]
Run = Callable[[Sequence[str], Feed], list[Any]]


class Merger:
    def __init__(self, run: Run, layout: Layout, batching: Batching, on_cpu: bool) -> None:
        self._run = run
        self._layout = layout
        self._batching = batching
        self._on_cpu = on_cpu
        self._trusted: set[tuple[tuple[str, ...], bool]] = set()  # output names, and whether padded
        self.refusal: str | None = None  # why calls now run singly

    def run_together(self, names: Sequence[str], feeds: list[Feed]) -> list[list[Any]]:
        """The feeds have equal keys, and no more than `max_batch` rows in all."""
        if self.refusal is not None or len(feeds) == 1:
            return [self.run_alone(names, feed) for feed in feeds]
        sizes = [self._layout.padded_sizes(feed) or {} for feed in feeds]
        is_padded = any(each != sizes[0] for each in sizes)
        kind = tuple(names), is_padded
        if kind in self._trusted:
            return self._merged(names, feeds, sizes)
        alone = [self._run(names, feed) for feed in feeds]
        try:
            pairs = zip(self._merged(names, feeds, sizes), alone, strict=True)
            problem = next(filter(None, (difference(*pair, self._on_cpu) for pair in pairs)), None)
        except _Misshapen as error:
            problem = str(error)
        if problem is not None:
            self.refusal = f"a {'padded' if is_padded else 'merged'} batch did not match its calls run alone: {problem}"
        elif any(not np.array_equal(feed[name], feeds[0][name]) for feed in feeds for name in self._layout.inputs):
            self._trusted.add(kind)  # copies of one call would agree even if rows were mixed up
        return alone

    def run_alone(self, names: Sequence[str], feed: Feed) -> list[Any]:
        """A call with more rows than `max_batch` is split, and joined again."""
        most, layout = self._batching.max_batch, self._layout
        trait = None if self.refusal else layout.trait(names, feed)
        if trait is None or trait[1] <= most:
            return self._run(names, feed)
        parts = []
        for start in range(0, trait[1], most):
            stop = min(start + most, trait[1])
            # As two calls, so that a model whose rows affect each other is found out here too.
            middle = stop if (tuple(names), False) in self._trusted else (start + stop + 1) // 2
            halves = [self._rows(feed, a, b) for a, b in ((start, middle), (middle, stop)) if a < b]
            parts += self.run_together(names, halves)
            if self.refusal is not None:
                return self._run(names, feed)
        axes = [output.row_axis for name in names if (output := layout.outputs[name])]
        return [np.concatenate(pieces, axis) for axis, pieces in zip(axes, zip(*parts, strict=True), strict=True)]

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
                raise _Misshapen(f"output {name!r} has the shape {array.shape}, against its named dimensions")
            cut, start = [slice(None)] * array.ndim, 0
            for result, count, own in zip(results, counts, sizes, strict=True):
                cut[output.row_axis], start = slice(start, start + count), start + count
                for axis, dimension in output.trimmed.items():
                    cut[axis] = slice(own[dimension])
                result.append(array[tuple(cut)])
        return results

    def _stack(self, name: str, arrays: list[Any]) -> Any:
        shapes = {array.shape[1:] for array in arrays}
        if len(shapes) == 1:
            return np.concatenate(arrays)
        shape = sum(map(len, arrays)), *map(max, zip(*shapes, strict=True))
        stacked, start = np.full(shape, (self._batching.pad or {})[name], arrays[0].dtype), 0
        for array in arrays:
            stacked[start : start + len(array), *map(slice, array.shape[1:])] = array
            start += len(array)
        return stacked


class _Misshapen(ValueError):
    pass
