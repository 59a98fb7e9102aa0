"""What a CPU worker does with a block of items: prepares them, has the model's pool run them, and makes a table."""

import faulthandler
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import gpupool
from gpupool.batching.packing import halves
from gpupool.errors import JobError
from gpupool.jobs import arrow
from gpupool.jobs.arrow import Row, Shape, stored
from gpupool.jobs.errors import describe
from gpupool.jobs.file_readers import changed_in_mid_run
from gpupool.jobs.folder import FORMAT_VERSION
from gpupool.jobs.identity import on_disk
from gpupool.jobs.items import Block, Bundle, Labels, own_copy, weight
from gpupool.jobs.parts import NOTE, Ledger, RowSet, joined, those_that_fit
from gpupool.model.interface import NodeArg, cast_if_it_fits, element_dtype

Function = Callable[..., Any] | str | None


@dataclass(frozen=True)
class Plan:
    model: Any
    is_factory: bool
    preprocess: Function
    collate: Function
    postprocess: Function
    outputs: list[str] | None
    batch: int | None
    pad: dict[str, Any] | None
    providers: list[Any] | None
    sess_options: gpupool.SessionOptions | None
    shapes: dict[str, Shape]  # that the user has declared
    pool_options: dict[str, Any]
    # From the folder and the input:
    version: int = FORMAT_VERSION
    fingerprints: dict[str, Any] = field(default_factory=dict)
    labels: Labels = field(default_factory=Labels)
    features: Sequence[str] = ()  # the columns that are neither the key nor kept

    @property
    def max_batch(self) -> int:
        return self.batch or 32

    @property
    def may_merge(self) -> bool:
        """Whether the pool is to make batches of the items' feeds."""
        return not self.is_factory and self.collate is None and self.batch != 1

    def require_unchanged(self) -> None:
        for role, now in on_disk(self.fingerprints, self.model, self.version).items():
            if now != self.fingerprints[role]:
                raise JobError(f"a worker has started with another {role} than the job did. Undo the change to resume.")

    def load_model(self, pool: gpupool.Pool) -> tuple[Any, str | None]:
        """The model's handle, and why it is not batched, if it is not."""
        if self.is_factory:
            return pool.load(self.model), None
        if not self.may_merge:
            return pool.session(self.model, self.sess_options, self.providers), None
        batching = gpupool.Batching(self.max_batch, pad=self.pad)
        session = pool.session(self.model, self.sess_options, self.providers, batching=batching)
        reason = session.why_unbatched()
        return session, reason and reason.partition(". ")[0]


STEPS = ("pre-processing", "the model", "post-processing")

_PREPARING_SECONDS = 2.5  # the most for a block
_MOST_SECONDS = 4.0  # for all of its steps
_PREPARED_BYTES = 16 << 20  # at which they go to the model, once they fill a batch
_MOST_PREPARED_BYTES = 64 << 20
# These are the pool's fault, and not the item's.
FATAL = (gpupool.StartupError, gpupool.PoolBroken, JobError)

Outcome = list[Row] | str  # an item's rows, or what went wrong
Prepared = dict[Any, Any]  # the model's arguments, by the position of their item, or the positions of their items


class Failure(NamedTuple):
    position: int
    key: Any
    error: str


@dataclass
class BlockResult:
    handled: int = 0  # fewer than the block's items if time or room ran out
    size: int = 0  # roughly the bytes of their rows
    row_sets: list[RowSet] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STEPS, 0.0))
    findings: Any = None  # on Ray, those of the node's `Inspector`


class _Items(NamedTuple):
    """A bundle, taken apart before any function has had a chance to change its items."""

    bundle: Bundle
    values: list[Any]
    keys: list[Any]
    kept: list[Row]
    ledger: Ledger


class Steps:
    def __init__(self, plan: Plan, model: Any, is_merged: bool) -> None:
        self._plan = plan
        self._model = model
        self._is_merged = is_merged
        self._preprocess = _resolve("preprocess", plan.preprocess, plan.pool_options.get("timeout"))
        self._postprocess = _resolve("postprocess", plan.postprocess, plan.pool_options.get("timeout"))
        self._own_columns = {"index", "key", *plan.labels.keep}
        self._as_argument: Callable[[Any], Any] = _itself if self._preprocess is None else own_copy
        self._shapes = arrow.Shapes(plan.shapes)
        if not plan.is_factory:
            self._as_argument = Feeder(
                model.get_inputs(), () if plan.preprocess or plan.collate else plan.features
            ).feed
            self._plan_outputs(model.get_inputs(), {each.name: each for each in model.get_outputs()})

    def _plan_outputs(self, inputs: list[NodeArg], outputs: dict[str, NodeArg]) -> None:
        plan = self._plan
        self._outputs = plan.outputs or list(outputs)
        if unknown := [name for name in self._outputs if name not in outputs]:
            raise JobError(f"the model has no output named {unknown[0]!r}; its outputs are {list(outputs)}")
        rows = {each.shape[0] for each in inputs if each.shape}
        self._columns = [f"output_{name}" if name in self._own_columns else name for name in self._outputs]
        self._has_row_axis, shapes = [], []
        for output in map(outputs.__getitem__, self._outputs):
            shape: Shape = tuple(size if isinstance(size, int) else None for size in output.shape)
            has_row_axis = not shape or output.shape[0] in rows or plan.collate is not None
            self._has_row_axis.append(has_row_axis)
            shapes.append(shape[1:] if has_row_axis and shape[:1] in ((None,), (1,)) else shape)
        if plan.version > 1 and plan.postprocess is None:
            self._shapes = arrow.Shapes(dict(zip(self._columns, shapes, strict=True)) | plan.shapes)
        elif plan.version > 1:
            endings = [tuple(takewhile(bool, shape[::-1]))[::-1] for shape in shapes]
            self._shapes = arrow.Shapes(plan.shapes, endings)

    def run(self, block: Block, is_smallest: bool, most_bytes: int) -> BlockResult:
        """Items may turn out slower or larger than those before. Then it does only the first of them.

        The smallest blocks wait for the model however long it takes, or a slow batch would be run for nothing.
        """
        result, began = BlockResult(), time.monotonic()
        opened = list(map(self._open, block))
        values = [value for items in opened for value in items.values]
        outcomes: list[Outcome] = []
        started = time.monotonic()
        result.seconds["pre-processing"] = started - began
        deadline = math.inf if is_smallest else started + _MOST_SECONDS
        while len(outcomes) < len(values) and result.size < most_bytes:
            prepared = self._prepare(values, outcomes, result, started + _PREPARING_SECONDS)
            self._run_prepared(values, prepared, outcomes, result, deadline, most_bytes)
            if time.monotonic() > started + _PREPARING_SECONDS:
                break
        started, result.handled, start = time.monotonic(), len(outcomes), 0
        made: list[RowSet] = []
        for items in opened:
            made += self._row_sets(items, outcomes[start : (start := start + len(items.values))], result.failures)
        del outcomes
        for _, alike in groupby(made, lambda row_set: row_set.table.schema):
            result.row_sets.append(joined(list(alike)).ready_to_save(self._plan.version))
        result.seconds["post-processing"] += time.monotonic() - started
        return result

    def _open(self, bundle: Bundle) -> _Items:
        labels = self._plan.labels
        values = labels.values(bundle)
        keys, stamps = labels.keys(bundle, values), labels.stamps(bundle, values)
        kept = []
        if labels.keep and bundle.columns is None:
            records = (value if isinstance(value, Mapping) else {} for value in values)
            kept = [{name: arrow.stored(record.get(name)) for name in labels.keep} for record in records]
        return _Items(
            bundle, values, keys, kept, np.stack([bundle.indexes, stamps, labels.notes(bundle, keys, stamps)])
        )

    def _prepare(self, values: list[Any], outcomes: list[Outcome], result: BlockResult, deadline: float) -> Prepared:
        prepared: Prepared = {}
        preprocess, as_argument, batch = self._preprocess, self._as_argument, self._plan.max_batch
        size, started = 0, time.monotonic()
        for position in range(len(outcomes), len(values)):
            try:
                if isinstance(value := values[position], Exception):
                    raise value
                prepared[position] = value = as_argument(value if preprocess is None else preprocess(value))
                size += weight(value)
                outcomes.append("")
            except (Exception, SystemExit) as error:
                outcomes.append(describe(error))
            if size >= (_MOST_PREPARED_BYTES if len(prepared) % batch else _PREPARED_BYTES):
                break
            if time.monotonic() > deadline:
                break
        result.seconds["pre-processing"] += time.monotonic() - started
        return prepared

    def _run_prepared(
        self,
        values: list[Any],
        prepared: Prepared,
        outcomes: list[Outcome],
        result: BlockResult,
        deadline: float,
        most_bytes: int,
    ) -> None:
        began, finishing = time.monotonic(), 0.0
        allowance = _MOST_SECONDS - result.seconds["post-processing"]
        for position, answer in self._answers(values, prepared, outcomes):
            if type(answer) is not list and isinstance(answer, FATAL):
                raise answer
            answered = time.monotonic()
            outcomes[position] = outcome = self._finish(values[position], answer)
            for row in outcome if type(outcome) is list else ():
                result.size += weight(row)
            finishing += (now := time.monotonic()) - answered
            if now > deadline or finishing > allowance or result.size >= most_bytes:
                del outcomes[position + 1 :]
                break
        result.seconds["post-processing"] += finishing
        result.seconds["the model"] += time.monotonic() - began - finishing

    def _answers(self, values: list[Any], prepared: Prepared, outcomes: list[Outcome]) -> Iterator[tuple[int, Any]]:
        """In order, each item's position and what the model gave for it."""
        if self._plan.is_factory:
            answers = gpupool.imap(self._model, list(prepared.values()), return_exceptions=True)
        else:
            answers = self._model.map(list(prepared.values()), self._outputs, return_exceptions=True)
        return zip(prepared, answers, strict=True)

    def _finish(self, value: Any, answer: Any) -> Outcome:
        try:
            if isinstance(answer, Exception):
                raise answer
            if self._postprocess is not None:
                made = self._postprocess(value, answer)
                if self._plan.version > 1 and (made is None or isinstance(made, list)):
                    return [self._row(row) for row in made or ()]
            elif self._plan.is_factory:
                made = answer if isinstance(answer, Mapping) else {"output": answer}
            else:
                made = {}
                for column, has_row_axis, output in zip(self._columns, self._has_row_axis, answer, strict=True):
                    if type(output) is not np.ndarray:
                        output = arrow.stored(output)
                    is_one_row = has_row_axis and getattr(output, "ndim", 1) > 0 and len(output) == 1
                    made[column] = output[0] if is_one_row else output
                if not self._plan.shapes:
                    return [made]  # a session's outputs are nobody else's, and so need no copy
            return [self._row(made)]
        except (Exception, SystemExit) as error:
            return describe(error)

    def _row(self, made: Any) -> Row:
        """A copy, as a function may fill the same array or list for each item."""
        if type(made) is not dict and not isinstance(made, Mapping):
            several = ", a list of such dicts, or None" if self._plan.version > 1 else ""
            raise TypeError(f"postprocess must return a dict of column names and values{several}, not {made!r:.80}")
        row = {}
        for name, value in made.items():
            if not isinstance(name, str):
                raise TypeError(f"the names of a row's columns must be strings, not {name!r:.80}")
            if name in self._own_columns:
                raise ValueError(f"the column {name!r} is the job's own: give yours another name")
            row[name] = arrow.stored(value)
        for name, shape in self._plan.shapes.items():
            if name not in row:
                raise ValueError(f"a shape is declared for the column {name!r}, but the row has only {list(row)}")
            if row[name] is not None:
                row[name] = tensor = np.asarray(row[name])
                if not arrow.fits(tensor.shape, shape):
                    raise ValueError(f"the column {name!r} is declared with the shape {shape}, but has {tensor.shape}")
        return row

    def _row_sets(self, items: _Items, outcomes: list[Any], failures: list[Failure]) -> Iterator[RowSet]:
        """One, unless some items' rows do not fit in a table with the others."""
        bundle, labels = items.bundle, self._plan.labels
        if outcomes and (path := labels.changed(bundle.take(slice(len(outcomes))), items.ledger[NOTE])):
            raise changed_in_mid_run(path)

        def fail(place: int, error: str | Exception) -> None:
            text = error if isinstance(error, str) else describe(error)
            failures.append(Failure(int(bundle.indexes[place]), items.keys[place], text))

        def row_set(places: list[int]) -> RowSet:
            by_row = np.repeat(places, [len(outcomes[place]) for place in places])
            columns = {"index": pa.array(bundle.indexes[by_row]), **self._from_input(items, places, by_row)}
            columns |= arrow.to_columns([row for place in places for row in outcomes[place]], self._shapes)
            table = pa.table(columns)
            return RowSet(
                items.ledger[:, places], arrow.conform(table, arrow.as_read_back(table.schema)), self._is_merged
            )

        done = []
        for place, outcome in enumerate(outcomes):
            if type(outcome) is str:
                fail(place, outcome)
            else:
                done.append(place)
        return those_that_fit(done, row_set, fail) if done else iter(())

    def _from_input(self, items: _Items, places: list[int], by_row: Any) -> dict[str, Any]:
        """The key and the kept columns, with a value for each of these items' rows."""
        labels, typed = self._plan.labels, items.bundle.columns
        if typed is not None and labels.key in typed.column_names and not pa.types.is_nested(typed[labels.key].type):
            keys = typed[labels.key].take(by_row)
            keys = keys.cast(keys.type.value_type) if pa.types.is_dictionary(keys.type) else keys
        else:
            keys = arrow.key_column([items.keys[place] for place in places]).take(np.searchsorted(places, by_row))
        if typed is not None:
            return {"key": keys} | {name: typed[name].take(by_row) for name in labels.keep}
        kept = [items.kept[place] for place in by_row] if labels.keep else []
        return {"key": keys} | arrow.to_columns(kept, arrow.Shapes())


class CollatingSteps(Steps):
    """For a job whose `collate` function makes each batch's feed itself, which saves most of the work for each item."""

    def __init__(self, plan: Plan, model: Any, is_merged: bool) -> None:
        super().__init__(plan, model, is_merged)
        self._collate: Any = _resolve("collate", plan.collate, plan.pool_options.get("timeout"))

    def _prepare(self, values: list[Any], outcomes: list[Outcome], result: BlockResult, deadline: float) -> Prepared:
        prepared: Prepared = {}
        size, started = 0, time.monotonic()
        while len(outcomes) < len(values) and size < _PREPARED_BYTES and (not prepared or time.monotonic() < deadline):
            batch = range(len(outcomes), min(len(outcomes) + self._plan.max_batch, len(values)))
            outcomes += [describe(values[n]) if isinstance(values[n], Exception) else "" for n in batch]
            feeds = self._feeds(values, [position for position in batch if not outcomes[position]], outcomes)
            prepared |= feeds
            size += weight(feeds)
        result.seconds["pre-processing"] += time.monotonic() - started
        return prepared

    def _feeds(self, values: list[Any], batch: list[int], outcomes: list[Outcome]) -> Prepared:
        """One for the batch, or else one for each run of its items that `collate` accepts."""
        try:
            return {tuple(batch): self._as_argument(self._collate([values[n] for n in batch]))} if batch else {}
        except (Exception, SystemExit) as error:
            if len(batch) > 1:
                return self._halved(values, batch, outcomes)
            outcomes[batch[0]] = describe(error)
            return {}

    def _halved(self, values: list[Any], batch: list[int], outcomes: list[Outcome]) -> Prepared:
        first, second = halves(batch)
        return self._feeds(values, first, outcomes) | self._feeds(values, second, outcomes)

    def _answers(self, values: list[Any], prepared: Prepared, outcomes: list[Outcome]) -> Iterator[tuple[int, Any]]:
        batch: Any
        for batch, outputs in super()._answers(values, prepared, outcomes):
            if not isinstance(outputs, Exception):
                for name, output in zip(self._outputs, outputs, strict=True):
                    if (found := len(output) if getattr(output, "ndim", 1) else 0) != len(batch):
                        raise JobError(
                            f"with collate, each output needs a row for each item, but {name!r} has {found} for "
                            f"{len(batch)}. Return one row for each item, or leave that output out with --outputs."
                        )
                yield from [(n, [output[row : row + 1] for output in outputs]) for row, n in enumerate(batch)]
            elif len(batch) == 1 or isinstance(outputs, FATAL):
                yield batch[0], outputs
            else:
                yield from self._answers(values, self._halved(values, list(batch), outcomes), outcomes)


def make_steps(plan: Plan, model: Any, is_merged: bool) -> Steps:
    return (Steps if plan.collate is None else CollatingSteps)(plan, model, is_merged)


def explain_loss(error: BaseException) -> str:
    """A step that overruns ends its own worker, as nothing else stops a function that is stuck in C."""
    if isinstance(error, gpupool.WorkerLost) and (found := re.search(r"^Timeout \((.+)\)!$", str(error), re.MULTILINE)):
        return f"TaskTimeout: pre- or post-processing ran past its timeout of {found[1]}"
    return describe(error)


def _resolve(role: str, function: Function, timeout: float | None) -> Callable[..., Any] | None:
    try:
        found = resolve_name(function) if isinstance(function, str) else function
    except AttributeError as error:
        raise JobError(f"could not find the {role} function {function}: {error}") from error
    return found if found is None or timeout is None else partial(_call_within, timeout, found)


def _call_within(timeout: float, function: Callable[..., Any], *args: Any) -> Any:
    """The pool's own timeout would be the whole block's, and would count its wait for the model."""
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _itself(value: Any) -> Any:
    return value


class Feeder:
    def __init__(self, inputs: list[NodeArg], features: Sequence[str]) -> None:
        """Together, the columns `features` may feed a model whose only input is a row of as many numbers."""
        self._inputs = [
            (each.name, element_dtype(each.type) if each.type.startswith("tensor(") else None, len(each.shape))
            for each in inputs
        ]
        self._names = [each.name for each in inputs]
        self._width = inputs[0].shape[1] if len(inputs) == 1 and len(inputs[0].shape) == 2 else None
        self._features = features

    def feed(self, value: Any) -> dict[str, Any]:
        """A copy with the model's dtypes, and with a batch axis where it lacks one."""
        if type(value) is not dict and not isinstance(value, Mapping):
            if len(self._names) != 1:
                raise TypeError(
                    f"the model takes {self._names}, so a {type(value).__name__} needs a preprocess function"
                )
            value = {self._names[0]: value}
        feed = {}
        for name, dtype, rank in self._inputs:
            given = value[name] if name in value else self._from_features(name, value)
            is_ready = type(given) is np.ndarray and given.dtype is dtype and given.ndim == rank
            feed[name] = given.copy() if is_ready else _as_input(name, given, dtype, rank)
        return feed

    def _from_features(self, name: str, value: Mapping[str, Any]) -> list[Any]:
        if self._width == len(self._features) and all(column in value for column in self._features):
            return [_number(name, value[column]) for column in self._features]
        has_width = isinstance(self._width, int) and self._features
        advice = f"name the {self._width} that feed it with --columns, " if has_width else ""
        raise KeyError(
            f"the model takes {name!r}, but the item has only {list(value)}: "
            f"{advice}rename a column, or return it from a preprocess function"
        )


def _number(name: str, value: Any) -> Any:
    """Of a cell of a CSV file, or a line of text. It may also be a list of numbers, in JSON."""
    if not isinstance(value, str):
        return value
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(value)
    raise ValueError(
        f"input {name!r} takes numbers, not the text {value!r:.60}. Write them with a decimal point and "
        "no separators, or add a preprocess function."
    )


def _as_input(name: str, value: Any, dtype: np.dtype[Any] | None, rank: int) -> Any:
    if dtype is None:
        return own_copy(value)
    if not dtype.hasobject:
        value = _number(name, value)
    is_foreign = hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray)
    array = np.array(stored(value) if is_foreign else value, order="C")
    if not dtype.hasobject and array.dtype != dtype:
        if (cast := cast_if_it_fits(array, dtype)) is None:
            raise ValueError(f"input {name!r} takes {dtype}, which {value!r:.60} is not")
        array = cast
    return array[None] if array.ndim == rank - 1 else array.reshape((1,) * rank) if array.size == 1 and rank else array
