"""Shows, by running a model, that merging and padding leave its answers as they are.

A sample of real calls shows little, as rows may affect each other only when one of them is *loud*: far larger than
usual. So these proofs provoke the model with extreme values. `batching/layout.py` has already refused whatever the
model's graph shows to be unsafe.

Each worker makes the proofs once for each list of output names, at its first batch and at its first padded batch. They
run one or two rows at a time, and each run has the call's whole timeout. The proof for rows costs about 12 rows of
work, 45 if an output is a single number, and up to 120 for a label. The proof for padding takes about 50 to 115 runs of
one row, nearly half of them very short. Inputs of floats cost the most, as more values are tried in them.

A label is what a proof can miss: its rows may meet in a way that the graph hides and that no trial moves.
"""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.batching.layout import ROWS, WHOLE, Axes, Layout, Sizes
from gpupool.batching.merging import cut, merge
from gpupool.batching.packing import length_bucket
from gpupool.model.options import RunOptions
from gpupool.values.payloads import Merged
from gpupool.worker.health import broke_device, is_out_of_memory
from gpupool.worker.onnx.comparing import Columns, difference, distance

Feed = dict[str, Any]
Outputs = list[Any]
RunModel = Callable[..., Outputs]  # takes output names, a feed and perhaps run options

_LOUD = 1e4  # how many times larger an extreme neighbour's floats are
# The scale of a row that is far from the real ones, and still small beside a loud one. Padding is tried at this scale
# and no higher, as a mask that adds -10,000 to scores is not meant for larger values.
_RAISED = 1e2
# Padding is tried with small values too, of each sign and of both, as a tanh or a sigmoid flattens all extreme ones.
_SMALL_RANGES = (0.1, 0.3), (-0.3, -0.1), (-0.2, 0.3), (0.2, -0.3)
_REPEATS = 3  # of one batch, to learn how much the model differs from itself
_HALVINGS = 16  # of the way between two rows with different labels
_LENGTHS = 8  # that are tried one after another, and so leave every remainder of any stride up to 8


class Refuted(Exception):
    """A faster way changes the model's answers. The message says how."""


class Undecided(Exception):
    """These inputs could show nothing, though others may. The message says why."""


class Prover:
    """Proofs for calls that ask for one list of outputs."""

    def __init__(self, layout: Layout, names: Sequence[str], run_model: RunModel, on_cpu: bool) -> None:
        self._layout = layout
        self._names = names
        # A run with options is never captured as a graph, which would be wasted on a proof's shapes.
        self._run: Callable[[Feed], Outputs] = lambda feed: run_model(names, feed, RunOptions())
        self._on_cpu = on_cpu
        self._outputs = [output for name in names if (output := layout.outputs[name])]
        self._labels = [place for place, output in enumerate(self._outputs) if output.is_label]
        self._random = np.random.default_rng(0)

    # Neighbours

    def prove_rows(self, feed: Feed) -> Columns:
        """Shows that a row's result does not change when its neighbour does. Returns the outputs' columns.

        The same shape runs the same kernels, so not one bit may change. A row's result must also match its result
        alone, but for rounding.
        """
        first, second, alone = self._two_rows(feed)
        try:
            base = self._run(self._joined(first, second))
        except Exception as error:
            if broke_device(error):
                raise
            if is_out_of_memory(error):
                raise Undecided("there was no memory for a batch") from None
            raise Refuted(f"calls that ran alone failed as a batch: {error}") from None
        axes = [self._find_axes(place, alone[0][place].shape, base[place].shape) for place in range(len(base))]

        for place in (0, 1):
            self._compare_neighbours([first, second], place, base, axes, [_LOUD, -_LOUD])
        rows = [_row_of(base, axes, place) for place in (0, 1)]
        columns = Columns(axes)
        for expected in alone:
            self._require_shapes(expected, rows[0])
            columns.note(expected)
        for merged, expected in zip(rows, alone, strict=True):
            if problem := difference(merged, expected, self._on_cpu, columns):
                raise Refuted(f"a merged batch did not match its calls run alone: {problem}")
        self._require_numbers(base)
        if self._labels or any(_is_flat(array) for row in rows for array in row):
            self._try_other_rows(first, second, rows[0], axes)
        return columns

    def _try_other_rows(self, first: Feed, second: Feed, first_outputs: Outputs, axes: list[Axes]) -> None:
        """Repeats the proof on other rows, as a label or a clipped value may be too far from changing in real ones."""

        def run_beside_second(row: Feed) -> Outputs | None:
            outputs = self._attempt(self._joined(row, second))
            return outputs and _row_of(outputs, axes, 0)

        raised = [self._scaled(first, _RAISED), self._scaled(first, -_RAISED)]
        others = [second, *raised, self._scaled(first, _LOUD), self._scaled(first, -_LOUD)]
        for row in [*raised, *self._on_the_edge(first, first_outputs, others, run_beside_second)]:
            for place, pair in enumerate(([row, second], [second, row])):
                if (outputs := self._attempt(self._joined(*pair))) is not None:
                    self._compare_neighbours(pair, place, outputs, axes, [_LOUD, -_LOUD, 0])

    def _compare_neighbours(
        self, pair: list[Feed], place: int, base: Outputs, axes: list[Axes], scales: list[float]
    ) -> None:
        """Keeps the row at `place` in a pair and replaces the other. The kept row's outputs must stay as in `base`."""
        noise: list[float] | None = None
        for outputs in self._beside_others(pair[place], place, scales, may_copy=self._differ(*pair)):
            self._require_shapes(outputs, base)
            gaps = list(map(distance, _row_of(outputs, axes, place), _row_of(base, axes, place)))
            if any(gaps):
                noise = noise or self._noise(self._joined(*pair), base)
                for name, gap, allowed in zip(self._names, gaps, noise, strict=True):
                    if gap > allowed:
                        raise Refuted(f"a row of its output {name!r} changed when another row of the batch did")

    def _two_rows(self, feed: Feed) -> tuple[Feed, Feed, list[Outputs]]:
        """Two rows that are unlike if possible, and the outputs of each."""
        count = len(feed[next(iter(self._layout.inputs))])
        first = self._row(feed, 0)
        later = (self._row(feed, place) for place in range(1, count))
        real = next((row for row in later if self._differ(first, row)), first)
        if (first_alone := self._attempt(first)) is not None:
            # Noise is added if the model takes it, as a row of zeros stays zeros whatever a neighbour scales it by.
            for second in (self._changed(real, self._shaken), real):
                if (second_alone := self._attempt(second)) is not None:
                    return first, second, [first_alone, second_alone]
        raise Undecided("a single row failed")

    def _find_axes(self, place: int, one: tuple[int, ...], two: tuple[int, ...]) -> Axes:
        """The axes of an output, from its shapes for one row and for two."""
        changed = [axis for axis in range(len(one)) if one[axis] != two[axis]] if len(one) == len(two) else []
        if [(one[axis], two[axis]) for axis in changed] != [(1, 2)]:
            name = self._names[place]
            raise Refuted(f"its output {name!r} has no one axis of rows: its shape is {one} for one, {two} for two")
        named = self._outputs[place].axes
        axes = [WHOLE if axis == ROWS else axis for axis in named] if len(named) == len(one) else [WHOLE] * len(one)
        axes[changed[0]] = ROWS
        return tuple(axes)

    def _beside_others(self, kept: Feed, place: int, scales: list[float], may_copy: bool) -> Iterator[Outputs]:
        """The outputs of batches of two that have `kept` at `place`, beside a row at each of the scales."""

        def beside(other: Feed) -> Outputs | None:
            return self._attempt(self._joined(*((other, kept) if place else (kept, other))))

        has_run = False
        for scale in scales:
            if (outputs := beside(self._scaled(kept, scale))) is not None:
                has_run = True
                yield outputs
        if not has_run:
            # A model that rejects extremes still takes a copy of the row, if that is unlike its first neighbour.
            if not may_copy or (outputs := beside(kept)) is None:
                raise Undecided("it has had no two unlike rows that it accepts")
            yield outputs

    def _noise(self, feed: Feed, base: Outputs) -> list[float]:
        """How far each output may differ between runs of one batch, as on a device that adds in no fixed order."""
        noise = [0.0] * len(base)
        for _ in range(_REPEATS):
            again = self._run(feed)
            if problem := difference(again, base, self._on_cpu):
                raise Refuted(f"its outputs are random: between two runs of one batch, {problem}")
            # The next gap is as likely as any to be the widest, so the widest so far is doubled.
            noise = [max(most, 2 * gap) for most, gap in zip(noise, map(distance, again, base), strict=True)]
        return noise

    # Padding

    def prove_padding(self, call: Feed, size: Sizes, totals: Sizes, columns: Columns) -> Sizes:
        """Shows that padding a call's first row changes none of its results. Returns the sizes that it was padded to.

        The results must agree under much padding, for real, small and extreme values. A stride that is built from
        slices or reshapes is hidden in the graph, and gives a padded row one more frame at some lengths only. So the
        row is also stretched to the next few lengths, and to a few further ones. Last come very short rows, in which
        padding weighs most, as a maximum has few real values to take.
        """
        real, size = self._row(call, 0), (1, *size[1:])
        if (plain := self._attempt(real)) is None:
            raise Undecided("a single row failed")
        self._require_numbers(plain)
        longer = self._pad_far(real, size, totals, plain, columns)

        def stretched(extra: int) -> Sizes:
            return 1, *[min(length + extra, most) for length, most in zip(size[1:], longer[1:], strict=True)]

        for extra in range(_LENGTHS):
            variants = self._variants(self._resized(real, stretched(extra)))
            if extra == 0:
                variants = variants[1:]  # the first is the real row, which `_pad_far` has compared
            elif extra > 1:  # most strides show at one of two lengths, so only the first two get every variant
                variants = [variants[extra % len(variants)]]
            for row in variants:
                self._compare_padded(row, stretched(extra), longer, columns)
        further = range(_LENGTHS, max(most - length for length, most in zip(size, longer, strict=True)))
        for extra in Random(0).sample(further, min(len(further), _LENGTHS)):  # a long stride may go wrong only here
            self._compare_padded(self._resized(real, stretched(extra)), stretched(extra), longer, columns)
        if self._may_shorten(real):
            dimensions = len(size) - 1
            for length in range(1, _LENGTHS + 1):
                short, padded = (1, *[length] * dimensions), (1, *[2 * _LENGTHS] * dimensions)
                for row in self._variants(self._resized(real, short))[length % 2 :: 2]:
                    self._compare_padded(row, short, padded, columns)
        return longer

    def _compare_padded(self, row: Feed, size: Sizes, longer: Sizes, columns: Columns) -> None:
        """Requires the same results of a row with padding as without, if the model takes it in both ways."""
        alone = None if size == longer else self._attempt(row)
        padded = alone and self._attempt(self._padded(row, size, longer))
        if alone and padded:
            self._require_match(alone, padded, size, longer, columns)

    def _require_match(self, alone: Outputs, padded: Outputs, size: Sizes, longer: Sizes, columns: Columns) -> None:
        problem = misfit(self._names, padded, columns.axes, longer)
        if problem is None:
            (trimmed,) = cut(Merged(padded, columns.axes, [size]))
            problem = difference(trimmed, alone, self._on_cpu, columns)
        if problem is not None:
            raise Refuted(f"a padded row did not match the same row run alone: {problem}")

    def _may_shorten(self, row: Feed) -> bool:
        """Whether a row surely stays valid when cut short. It may not if an input states its length or masks a part."""
        return all(
            max(axes) > ROWS and (_is_flat(row[name]) or not _is_binary(row[name]))
            for name, axes in self._layout.inputs.items()
        )

    def _pad_far(self, row: Feed, size: Sizes, totals: Sizes, alone: Outputs, columns: Columns) -> Sizes:
        """Pads a row to twice its length or more, requires the outputs that it gave `alone`, and returns those sizes.

        If the model takes nothing so long, the row is padded only to the batch's `totals`.
        """
        far = [
            max(total, length_bucket(max(2 * n, n + _LENGTHS))) for n, total in zip(size[1:], totals[1:], strict=True)
        ]
        for longer in dict.fromkeys([(1, *far), (1, *totals[1:])]):
            if padded := self._attempt(self._padded(row, size, longer)):
                self._require_match(alone, padded, size, longer, columns)
                return longer
        raise Undecided("a padded row failed")

    def _resized(self, row: Feed, size: Sizes) -> Feed:
        """A row that is cut short, or made longer by repeating it."""
        resized = dict(row)
        for name, axes in self._layout.inputs.items():
            for axis, kind in enumerate(axes):
                if kind > ROWS:
                    resized[name] = resized[name].take(range(size[kind]), axis, mode="wrap")
        return resized

    def _variants(self, row: Feed) -> list[Feed]:
        """The row itself, and then copies with extreme and with small values in its padded inputs."""
        fills = self._layout.fills
        padded = [name for name in fills if max(self._layout.inputs[name]) > ROWS]
        # Beside another padded input, one of only zeros and ones may be its mask, and is left alone.
        names = [name for name in padded if len(padded) == 1 or not _is_binary(row[name])]
        scales = _RAISED, -_RAISED
        others = [{name: self._extreme(row[name], scale, fills[name]) for name in names} for scale in scales]
        floats = [name for name in names if row[name].dtype.kind == "f"]
        others += [{name: _ramp(row[name], low, high) for name in floats} for low, high in _SMALL_RANGES]
        return [row, *[row | values for values in others if values]]

    def _padded(self, row: Feed, size: Sizes, longer: Sizes) -> Feed:
        return merge(self._layout, [row], [size], longer, np.empty)

    # Making and running rows

    def _on_the_edge(
        self, row: Feed, outputs: Outputs, others: list[Feed], run: Callable[[Feed], Outputs | None]
    ) -> list[Feed]:
        """Two rows that are nearly equal and have different labels, so that a slight influence changes one.

        They lie between `row` and one of the `others`. There are none unless its floats can change a label.
        """
        floats = [name for name in self._layout.inputs if row[name].dtype.kind == "f"]

        def moves_label(feed: Feed) -> bool:
            got = run(feed)
            return got is not None and any(difference([got[n]], [outputs[n]], self._on_cpu) for n in self._labels)

        if not floats or not self._labels:
            return []
        ends = (row | {name: other[name] for name in floats} for other in others)
        near, far = row, next(filter(moves_label, ends), None)
        if far is None:
            return []
        for _ in range(_HALVINGS):
            middle = row | {name: near[name] / 2 + far[name] / 2 for name in floats}
            near, far = (near, middle) if moves_label(middle) else (middle, far)
        return [near, far]

    def _attempt(self, feed: Feed) -> Outputs | None:
        """Runs a made-up feed, or gives None if the model rejects it. That error must reach no caller."""
        try:
            return self._run(feed)
        except Exception as error:
            if broke_device(error):
                raise
            if is_out_of_memory(error):  # a check that could not run must not count as passed
                raise Undecided("there was no memory for its trial runs") from None
            return None

    def _require_shapes(self, outputs: Outputs, base: Outputs) -> None:
        for name, ours, theirs in zip(self._names, outputs, base, strict=True):
            if ours.shape != theirs.shape:
                raise Refuted(f"the shape of its output {name!r} depends on the values in the batch")

    def _require_numbers(self, outputs: Outputs) -> None:
        for name, array in zip(self._names, outputs, strict=True):
            if array.dtype.kind == "f" and array.size and np.isnan(array).all():
                raise Undecided(f"its output {name!r} was all NaN")

    def _changed(self, feed: Feed, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Feed:
        """The feed, with `change` applied to each input that has rows."""
        return feed | {name: change(feed[name]) for name in self._layout.inputs}

    def _row(self, feed: Feed, place: int) -> Feed:
        return self._changed(feed, lambda array: array[place : place + 1])

    def _joined(self, first: Feed, second: Feed) -> Feed:
        return first | {name: np.concatenate([first[name], second[name]]) for name in self._layout.inputs}

    def _differ(self, first: Feed, second: Feed) -> bool:
        return any(distance(first[name], second[name]) for name in self._layout.inputs)

    def _scaled(self, row: Feed, scale: float) -> Feed:
        return self._changed(row, lambda array: self._extreme(array, scale))

    def _shaken(self, array: NDArray[Any]) -> NDArray[Any]:
        """An array with noise added, if it holds floats."""
        return (array + self._random.random(array.shape)).astype(array.dtype) if array.dtype.kind == "f" else array

    def _extreme(self, array: NDArray[Any], scale: float, fill: Any = None) -> NDArray[Any]:
        """An array like this one, of extreme values.

        Floats become about `scale` times as large. Any other type gets a high value if `scale` is positive, and
        otherwise a low one.
        """
        kind, is_high = array.dtype.kind, scale > 0
        if kind == "f":
            most = float(np.finfo(array.dtype).max) / (4 * _LOUD)
            size = np.minimum(np.abs(np.nan_to_num(array.astype(float))) + 1, most)
            return np.asarray(size * self._random.uniform(0.5, 1.5, array.shape) * scale, array.dtype)
        if kind not in "iu":
            return np.full_like(array, is_high if kind == "b" else "text" * is_high)
        if array.itemsize <= 2:  # samples or pixels
            return np.full_like(array, np.iinfo(array.dtype).max if is_high else np.iinfo(array.dtype).min)
        # Wider integers are often indices, and one out of range can break a device. So only values that were seen are
        # used, but not the `fill`, which may mark a token as padding.
        seen = np.append(array, np.array([0, 1], array.dtype)) if fill is None else array[array != fill]
        return np.full_like(array, seen.max() if is_high else seen.min()) if seen.size else array


def misfit(names: Sequence[str], outputs: Outputs, axes: list[Axes], totals: Sizes) -> str | None:
    """Says which output cannot be cut as its axes say, if any."""
    for name, array, its_axes in zip(names, outputs, axes, strict=True):
        sizes = zip(its_axes, array.shape, strict=False)
        if array.ndim != len(its_axes) or any(axis != WHOLE and n != totals[axis] for axis, n in sizes):
            return f"its output {name!r} has the shape {array.shape}, which does not follow from its inputs'"
    return None


def _row_of(outputs: Outputs, axes: list[Axes], place: int) -> Outputs:
    return [np.take(array, [place], its_axes.index(ROWS)) for array, its_axes in zip(outputs, axes, strict=True)]


def _ramp(like: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    return np.linspace(low, high, like.size).reshape(like.shape).astype(like.dtype)


def _is_flat(array: NDArray[Any]) -> bool:
    return bool((array == array.flat[:1]).all())


def _is_binary(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "fiub" and bool(((array == 0) | (array == 1)).all())
