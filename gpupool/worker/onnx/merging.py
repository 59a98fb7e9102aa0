"""Runs the calls of a batch as one run, in one of a few shapes where the session is on a device.

Named dimensions say how to merge, but not whether rows affect each other. So the first batch of each kind is
compared with the same calls run alone, and later one call now and then. If they differ, calls run singly from
then on.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gpupool import context
from gpupool.batching.layout import ROWS, WHOLE, Forms, Layout, Sizes
from gpupool.batching.merging import Empty, cut, merge, totals_of
from gpupool.batching.packing import length_bucket, row_bucket
from gpupool.protocol.messages import MERGING, Verdict
from gpupool.values.payloads import Merged
from gpupool.worker.health import broke_device
from gpupool.worker.onnx.comparing import difference

Feed = dict[str, Any]
Outputs = list[Any]
RunModel = Callable[[Sequence[str], Feed], Outputs]

_SPOT_CHECK_EVERY = 32
_OUT_OF_MEMORY = re.compile("out of memory|failed to allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE)


class Batch(NamedTuple):
    """Calls that are ready to run as one."""

    names: Sequence[str]  # of the outputs
    feed: Feed
    sizes: list[Sizes]  # of each call
    totals: Sizes  # of the feed, which a bucket makes larger than its calls need


class _Kind(NamedTuple):
    """Batches that one check speaks for."""

    names: tuple[str, ...]
    is_merged: bool
    is_padded: bool


class Merger:
    """Several threads may use it at once."""

    def __init__(self, layout: Layout, max_batch: int, on_cpu: bool) -> None:
        self.forms = Forms(layout)
        self.verdict = Verdict()
        self._layout = layout
        self._max_batch = max_batch
        self._on_cpu = on_cpu
        self._trusted: dict[_Kind, float] = {}  # and the most padding that has proved harmless
        self._batches = 0
        self._unfit: set[Sizes] = set()  # buckets that the model refuses, as when they pass its longest input

    @property
    def refusal(self) -> str | None:
        """Why calls now run singly."""
        return self.verdict.refuted.get(MERGING)

    def _note_use(self) -> None:
        if not self.verdict.used:
            self.verdict.used = frozenset([MERGING])
            context.report(self.verdict)

    # Preparing

    def merge(self, names: Sequence[str], feeds: list[Feed], empty: Empty) -> Batch | None:
        """None if these calls cannot run as one."""
        forms = [self.forms.of(names, feed) for feed in feeds]
        if self.refusal is not None or len({form and form.key.kind for form in forms}) > 1 or forms[0] is None:
            return None
        sizes = [form.sizes for form in forms if form]
        totals = self._bucket(names, totals_of(sizes))
        return Batch(names, merge(self._layout, feeds, sizes, totals, empty), sizes, totals)

    def adopt(
        self, names: Sequence[str], feed: Feed, merged: Merged, stage: Callable[[Feed], Feed], empty: Empty
    ) -> Batch | None:
        """A batch that a caller has merged. None if the model has changed since, and is merged in another way."""
        form, layout = self.forms.of(names, feed), self._layout
        if self.refusal is not None or form is None or merged.axes != layout.axes_of(merged.names):
            return None
        if not layout.can_pad(names) and len({size[1:] for size in merged.sizes}) > 1:
            return None
        totals = self._bucket(names, form.sizes)
        feed = stage(feed) if totals == form.sizes else merge(layout, [feed], [form.sizes], totals, empty)
        return Batch(names, feed, merged.sizes, totals)

    def fill_bucket(self, names: Sequence[str], feed: Feed, empty: Empty) -> Batch | None:
        """One call, rounded up to its bucket. None if it runs as it is."""
        form = None if self._on_cpu or self.refusal else self.forms.of(names, feed)
        if form is None or form.key.rows > self._max_batch or self._bucket(names, form.sizes) == form.sizes:
            return None
        return self.merge(names, [feed], empty)

    def buckets_up_to(self, names: Sequence[str], feed: Feed) -> Iterator[Feed]:
        """A feed for each bucket that calls no longer than this one can fall in, made from its first row."""
        form = None if self._on_cpu else self.forms.of(names, feed)
        if form is None:
            return
        rows = {row_bucket(count, self._max_batch) for count in range(1, self._max_batch + 1)}
        lengths = [{size} for size in self._bucket(names, form.sizes)[1:]]
        if len(lengths) == 1 and self._layout.can_pad(names):  # with several, their combinations would be too many
            lengths[0].update(length_bucket(length) for length in range(2, form.sizes[1]))
        for totals in sorted(product(rows, *lengths), reverse=True):  # the largest first, so that arenas grow once
            size = (1, *map(min, form.sizes[1:], totals[1:]))
            yield merge(self._layout, self._calls(feed, [size]), [size], totals, np.empty)

    def _bucket(self, names: Sequence[str], exact: Sizes) -> Sizes:
        """A device plans afresh for each new shape, and replays only shapes that recur."""
        if self._on_cpu:
            return exact
        lengths = map(length_bucket, exact[1:]) if self._layout.can_pad(names) else exact[1:]
        bucket = (row_bucket(exact[ROWS], self._max_batch), *lengths)
        return exact if bucket in self._unfit else bucket

    # Running

    def run(self, batch: Batch, run_model: RunModel) -> Merged | list[Outputs]:
        """The calls' outputs: still merged, or else one by one."""
        lengths = [math.prod(size[1:]) for size in set(batch.sizes)]
        padding = math.prod(batch.totals[1:]) / min(lengths) - 1
        kind = _Kind(tuple(batch.names), len(batch.sizes) > 1, padding > 0)
        if self.refusal is not None:
            return self._each_alone(batch, run_model)
        if kind not in self._trusted:
            return self._check_all(kind, padding, batch, run_model)
        merged = self._run_merged(batch, run_model)
        self._batches += 1
        # A little padding can hide in rounding what a lot would show, and some faults show only on some data.
        if padding > 2 * self._trusted[kind] or self._batches % _SPOT_CHECK_EVERY == 0:
            place = min(range(len(batch.sizes)), key=lambda place: math.prod(batch.sizes[place][1:]))
            if not self._agree(kind, cut(merged, [place]), self._each_alone(batch, run_model, [place])):
                return self._each_alone(batch, run_model)
            self._trusted[kind] = max(padding, self._trusted[kind])
        self._note_use()
        return merged

    def run_call(self, names: Sequence[str], feed: Feed, run_model: RunModel) -> Outputs:
        """One call. If it has more rows than `max_batch` it is split, and joined again."""
        most, form = self._max_batch, None if self.refusal else self.forms.of(names, feed)
        if form is None or (rows := form.key.rows) <= most:
            return run_model(names, feed)
        if (kind := _Kind(tuple(names), True, False)) not in self._trusted:  # rows that mix cannot be split either
            first, half = self._rows(feed, 0, 1), max(most // 2, 1)
            other = next((n for n in range(rows) if self._differ([first, self._rows(feed, n, n + 1)])), 1)
            halves = [self._rows(feed, 0, half), self._rows(feed, other, other + half)]
            sizes = [(len(each[next(iter(self._layout.inputs))]), *form.sizes[1:]) for each in halves]
            self._check_all(kind, 0, self._exact(names, halves, sizes), run_model)
            if self.refusal is not None:
                return run_model(names, feed)
        parts = []
        for part in (self._rows(feed, start, start + most) for start in range(0, rows, most)):
            batch = self.fill_bucket(names, part, np.empty)
            parts.append(run_model(names, part) if batch is None else by_call(self.run(batch, run_model))[0])
        axes = [output.axes.index(ROWS) for name in names if (output := self._layout.outputs[name])]
        return [np.concatenate(pieces, axis) for axis, pieces in zip(axes, zip(*parts, strict=True), strict=True)]

    def _run_merged(self, batch: Batch, run_model: RunModel) -> Merged:
        try:
            outputs = run_model(batch.names, batch.feed)
        except Exception as error:
            if batch.totals == totals_of(batch.sizes) or broke_device(error):
                raise
            exact = self._exact(batch.names, self._calls(batch.feed, batch.sizes), batch.sizes)
            merged = self._run_merged(exact, run_model)
            self._unfit.add(batch.totals)  # only now, as the fault might have been a call's
            return merged
        axes = [output.axes for name in batch.names if (output := self._layout.outputs[name])]
        for name, array, its_axes in zip(batch.names, outputs, axes, strict=True):
            sizes = zip(its_axes, array.shape, strict=False)
            if array.ndim != len(its_axes) or any(axis != WHOLE and n != batch.totals[axis] for axis, n in sizes):
                raise ValueError(f"output {name!r} has the shape {array.shape}, against its named dimensions")
        return Merged(outputs, axes, batch.sizes)

    def _exact(self, names: Sequence[str], feeds: list[Feed], sizes: list[Sizes]) -> Batch:
        totals = totals_of(sizes)
        return Batch(names, merge(self._layout, feeds, sizes, totals, np.empty), sizes, totals)

    def _calls(self, feed: Feed, sizes: list[Sizes], places: Sequence[int] | None = None) -> list[Feed]:
        """The feeds that a merged one was made of."""
        merged = Merged(list(feed.values()), self._layout.axes_of(feed), sizes)
        return [dict(zip(feed, arrays, strict=True)) for arrays in cut(merged, places)]

    def _rows(self, feed: Feed, start: int, stop: int) -> Feed:
        return {name: array[start:stop] if name in self._layout.inputs else array for name, array in feed.items()}

    # Checking

    def _each_alone(self, batch: Batch, run_model: RunModel, places: Sequence[int] | None = None) -> list[Outputs]:
        return [run_model(batch.names, feed) for feed in self._calls(batch.feed, batch.sizes, places)]

    def _check_all(self, kind: _Kind, padding: float, batch: Batch, run_model: RunModel) -> list[Outputs]:
        alone = self._each_alone(batch, run_model)
        try:
            # Copies of one call would agree even if rows were mixed up, so they prove nothing.
            is_telling = not kind.is_merged or self._differ(self._calls(batch.feed, batch.sizes))
            if self._agree(kind, cut(self._run_merged(batch, run_model)), alone) and is_telling:
                self._trusted[kind] = padding
        except Exception as error:
            if broke_device(error):
                raise
            if not _OUT_OF_MEMORY.search(str(error)):
                self._refuse(f"calls that ran alone failed as a batch: {error}")
        return alone

    def _agree(self, kind: _Kind, merged: list[Outputs], alone: list[Outputs]) -> bool:
        for pair in zip(merged, alone, strict=True):
            if problem := difference(*pair, self._on_cpu):
                how = "padded" if kind.is_padded else "merged"
                self._refuse(f"a {how} batch did not match its calls run alone: {problem}")
                return False
        return True

    def _refuse(self, reason: str) -> None:
        self.verdict.refuted = {MERGING: reason}
        context.report(self.verdict)
        context.warn(f"calls to a session will run singly from now on, as {reason}")

    def _differ(self, feeds: list[Feed]) -> bool:
        return any(not np.array_equal(feed[name], feeds[0][name]) for feed in feeds for name in self._layout.inputs)


def by_call(outputs: Merged | list[Outputs]) -> list[Outputs]:
    return cut(outputs) if isinstance(outputs, Merged) else outputs
