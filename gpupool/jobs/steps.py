"""What a CPU worker does with a block of items: the three steps of a job, and then row sets of what they gave.

Items are prepared in *groups*, each of which becomes one argument for the model. `collate` makes a feed of up to a
whole batch of items, and `preprocess` is `collate` for a group of one. The prepared groups go to the model a *lot* at
a time, which bounds the memory that their feeds take.
"""

import faulthandler
import gc
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from operator import itemgetter
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import gpupool
from gpupool.batching.packing import halves
from gpupool.errors import JobError
from gpupool.jobs import arrow, item_files
from gpupool.jobs.arrow import Row, Shape
from gpupool.jobs.errors import describe
from gpupool.jobs.feeds import Feeder
from gpupool.jobs.input_files import changed_in_mid_run
from gpupool.jobs.items import Block, Bundle, PathRules, count_items, fetched, own_copy, rough_bytes
from gpupool.jobs.parts import STAMP, Ledger, RowSet, joined, those_that_fit
from gpupool.jobs.plan import Plan
from gpupool.model.interface import NodeArg

PREPROCESSING, MODEL, POSTPROCESSING = STEPS = "pre-processing", "the model", "post-processing"
FATAL = (gpupool.StartupError, gpupool.PoolBroken, JobError)  # errors that stop the job, as no item is to blame

Outcome = list[Row] | str  # an item's rows, or what went wrong. It is "" while the item waits for the model.
Prepared = dict[range, Any]  # the model's arguments, by the positions of each one's group of items


class Limits(NamedTuple):
    """The time and bytes at which a worker returns early from a block. The driver sends the rest again."""

    seconds: float  # no more items are prepared after the first half of this time
    size: int  # the bytes of the rows. It also bounds a lot's feeds.


@dataclass(frozen=True)
class FailedItem:
    """An item that failed, as the shard's list of errors has it."""

    index: int
    key: Any
    error: str


@dataclass
class BlockResult:
    """What a CPU worker returns for a block."""

    handled: int = 0  # how many of the block's first items it did: not all, if time or room ran out
    size: int = 0  # roughly the bytes of their rows
    row_sets: list[RowSet] = field(default_factory=list)
    failures: list[FailedItem] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STEPS, 0.0))  # by step
    inspection: Any = None  # on Ray, the node's `Inspection` after this block


class _Opened(NamedTuple):
    """A bundle's decoded items. Their keys and stamps are taken first, as the user's functions may change an item."""

    bundle: Bundle
    values: list[Any]
    keys: list[Any]
    kept: list[Row]  # each item's kept columns, unless the bundle has them as Arrow columns
    ledger: Ledger


@dataclass
class _Work:
    """A block on its way through the steps. An item's position is its place in `values`."""

    values: list[Any]
    limits: Limits
    started: float = field(default_factory=time.monotonic)
    outcomes: list[Outcome] = field(default_factory=list)  # by position, for the items that have been begun
    result: BlockResult = field(default_factory=BlockResult)

    @property
    def prepare_until(self) -> float:
        return self.started + self.limits.seconds / 2


class Steps:
    """Runs a job's blocks. Each CPU worker has one, with a handle of the model, or the model itself."""

    def __init__(self, plan: Plan, model: Any, is_merged: bool) -> None:
        """`is_merged` says whether the model's pool runs the items in batches."""
        self._plan = plan
        self._model = model
        self._is_merged = is_merged
        self._prepare_group = _function(plan, "collate") or _for_one(_function(plan, "preprocess"))
        self._postprocess = _function(plan, "postprocess")
        self._own_columns = {"index", "key", *plan.rules.keep}
        # What `preprocess` returns is copied, as it may fill the same array for the next item.
        self._as_argument: Callable[[Any], Any] = own_copy if plan.preprocess else lambda item: item
        self._shapes = arrow.Shapes(plan.shapes)
        if not plan.is_factory:
            features = () if plan.preprocess or plan.collate else plan.rules.features
            self._as_argument = Feeder(model.get_inputs(), features).feed
            self._plan_outputs(model.get_inputs(), {each.name: each for each in model.get_outputs()})
        gc.freeze()  # a block's many small objects cause frequent collections, which now skip the libraries' objects

    def _plan_outputs(self, inputs: list[NodeArg], outputs: dict[str, NodeArg]) -> None:
        """Finds the column for each of an ONNX model's outputs, and the axes that the model fixes."""
        plan = self._plan
        self._outputs = plan.outputs or list(outputs)
        if unknown := [name for name in self._outputs if name not in outputs]:
            raise JobError(f"the model has no output named {unknown[0]!r}; its outputs are {list(outputs)}")
        row_sizes = {each.shape[0] for each in inputs if each.shape}
        self._columns = [f"output_{name}" if name in self._own_columns else name for name in self._outputs]
        self._has_row_axis, shapes = [], []
        for output in map(outputs.__getitem__, self._outputs):
            shape: Shape = tuple(size if isinstance(size, int) else None for size in output.shape)
            has_row_axis = not shape or output.shape[0] in row_sizes or plan.collate is not None
            self._has_row_axis.append(has_row_axis)
            shapes.append(shape[1:] if has_row_axis and shape[:1] in ((None,), (1,)) else shape)
        if plan.version > 1 and plan.postprocess is None:
            self._shapes = arrow.Shapes(dict(zip(self._columns, shapes, strict=True)) | plan.shapes)
        elif plan.version > 1:  # each output's last axes, so far as they are fixed: (384,) for [n, length, 384]
            endings = [tuple(takewhile(bool, shape[::-1]))[::-1] for shape in shapes]
            self._shapes = arrow.Shapes(plan.shapes, endings)

    def run(self, block: Block, limits: Limits) -> BlockResult:
        """Takes a block through the steps, or as many of its first items as `limits` allow."""
        with fetched(block) as arrivals:
            return self._run(arrivals, count_items(block), limits)

    def _run(self, arrivals: Iterator[Block], count: int, limits: Limits) -> BlockResult:
        began = time.monotonic()
        opened = list(map(self._open, next(arrivals)))
        work = _Work([value for items in opened for value in items.values], limits)
        result = work.result
        while len(work.outcomes) < count and result.size < limits.size:
            if len(work.outcomes) == len(work.values):
                more = list(map(self._open, next(arrivals)))
                opened += more
                work.values += [value for items in more for value in items.values]
            prepared = self._prepare(work)
            result.seconds[PREPROCESSING] += time.monotonic() - began
            self._run_prepared(work, prepared)
            began = time.monotonic()
            if began > work.prepare_until:
                break
        result.handled, start = len(work.outcomes), 0
        made: list[RowSet] = []
        for items in opened:
            made += self._row_sets(items, work.outcomes[start : start + len(items.values)], result.failures)
            start += len(items.values)
        work.outcomes.clear()  # the rows are in `made` now, and may be large
        for _, alike in groupby(made, lambda row_set: row_set.table.schema):
            result.row_sets.append(joined(list(alike)).ready_to_save(self._plan.version))
        result.seconds[POSTPROCESSING] += time.monotonic() - began
        return result

    def _open(self, bundle: Bundle) -> _Opened:
        rules = self._plan.rules
        values = rules.values(bundle)
        keys = rules.keys(bundle, values)
        kept = []
        if rules.keep and bundle.columns is None:
            records = (value if isinstance(value, Mapping) else {} for value in values)
            kept = [{name: arrow.storable_copy(record.get(name)) for name in rules.keep} for record in records]
        return _Opened(bundle, values, keys, kept, rules.ledger(bundle, values, keys))

    def _prepare(self, work: _Work) -> Prepared:
        """Pre-processes the next lot of items, until it has enough bytes or the time for preparing is over."""
        values, outcomes, size = work.values, work.outcomes, 0
        batch, prepare_until, most_bytes = self._plan.max_batch, work.prepare_until, work.limits.size
        step = batch if self._plan.collate else 1
        prepared: Prepared = {}
        starts = range(len(outcomes), len(values), step)
        outcomes += [""] * (len(values) - len(outcomes))
        for group in map(range, starts, [*starts[1:], len(values)]):
            size += self._add_group(work, group, prepared)
            # Past half the limit, a lot ends with a whole batch. At twice the limit, it ends anyway.
            is_full = size >= most_bytes // 2 and (len(prepared) * step % batch == 0 or size >= 2 * most_bytes)
            if is_full or time.monotonic() > prepare_until:
                del outcomes[group.stop :]
                break
        return prepared

    def _add_group(self, work: _Work, group: range, prepared: Prepared) -> int:
        """Adds the model's argument for a group of items, and returns its bytes. A group that fails is halved."""
        items = work.values[group.start : group.stop]
        try:
            for item in items:
                if isinstance(item, Exception):  # it could not be read
                    raise item
            prepared[group] = argument = self._as_argument(self._prepare_group(items))
        except (Exception, SystemExit) as error:
            if len(group) > 1:
                return sum(self._add_group(work, half, prepared) for half in halves(group))
            work.outcomes[group.start] = describe(error)
            return 0
        return rough_bytes(argument)

    def _run_prepared(self, work: _Work, prepared: Prepared) -> None:
        """Has the model run the prepared items, and post-processes each until time or room runs out."""
        values, outcomes, result = work.values, work.outcomes, work.result
        began, finishing = time.monotonic(), 0.0
        finish_until, most_bytes = work.started + work.limits.seconds, work.limits.size
        for position, answer in self._answers(work, prepared):
            if type(answer) is not list and isinstance(answer, FATAL):
                raise answer
            answered = time.monotonic()
            outcomes[position] = outcome = self._finish(values[position], answer)
            for row in outcome if type(outcome) is list else ():
                result.size += rough_bytes(row)
            now = time.monotonic()
            finishing += now - answered
            if now > finish_until or result.size >= most_bytes:
                del outcomes[position + 1 :]
                break
        result.seconds[POSTPROCESSING] += finishing
        result.seconds[MODEL] += time.monotonic() - began - finishing

    def _answers(self, work: _Work, prepared: Prepared) -> Iterator[tuple[int, Any]]:
        """In order, each item's position and what the model gave for it, which may be an exception."""
        if self._plan.is_factory:
            answers = gpupool.imap(self._model, list(prepared.values()), return_exceptions=True)
        else:
            answers = self._model.map(list(prepared.values()), self._outputs, return_exceptions=True)
        for group, answer in zip(prepared, answers, strict=True):
            if self._plan.collate and not isinstance(answer, Exception):
                yield from zip(group, self._by_item(answer, len(group)), strict=True)
            elif len(group) == 1 or isinstance(answer, FATAL):
                yield group.start, answer
            else:  # the model has refused one of the group's items
                again: Prepared = {}
                for half in halves(group):
                    self._add_group(work, half, again)
                yield from self._answers(work, again)

    def _by_item(self, outputs: list[Any], items: int) -> list[list[Any]]:
        """Cuts the outputs for a feed from `collate` into each item's row."""
        for name, output in zip(self._outputs, outputs, strict=True):
            found = len(output) if getattr(output, "ndim", 1) else 0
            if found != items:
                raise JobError(
                    f"with collate, each output needs a row for each item, but {name!r} has {found} for "
                    f"{items}. Return one row for each item, or leave that output out with --outputs."
                )
        return [[output[row : row + 1] for output in outputs] for row in range(items)]

    def _finish(self, value: Any, answer: Any) -> Outcome:
        """Post-processes one item, given what the model gave for it."""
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
                        output = arrow.storable_copy(output)
                    is_one_row = has_row_axis and getattr(output, "ndim", 1) > 0 and len(output) == 1
                    made[column] = output[0] if is_one_row else output
                if not self._plan.shapes:
                    return [made]  # nothing else holds a session's outputs, so they need no copy
            return [self._row(made)]
        except (Exception, SystemExit) as error:
            return describe(error)

    def _row(self, made: Any) -> Row:
        """Checks a row, and copies it, as a function may fill the same array or list for each item."""
        if type(made) is not dict and not isinstance(made, Mapping):
            several = ", a list of such dicts, or None" if self._plan.version > 1 else ""
            raise TypeError(f"postprocess must return a dict of column names and values{several}, not {made!r:.80}")
        row = {}
        for name, value in made.items():
            if not isinstance(name, str):
                raise TypeError(f"the names of a row's columns must be strings, not {name!r:.80}")
            if name in self._own_columns:
                raise ValueError(f"the column {name!r} is the job's own: give yours another name")
            row[name] = arrow.storable_copy(value)
        for name, shape in self._plan.shapes.items():
            if name not in row:
                raise ValueError(f"a shape is declared for the column {name!r}, but the row has only {list(row)}")
            if row[name] is not None:
                row[name] = tensor = np.asarray(row[name])
                if not arrow.fits(tensor.shape, shape):
                    raise ValueError(f"the column {name!r} is declared with the shape {shape}, but has {tensor.shape}")
        return row

    def _row_sets(self, items: _Opened, outcomes: list[Any], failures: list[FailedItem]) -> Iterator[RowSet]:
        """Makes a bundle's row sets, and adds its failed items to `failures`.

        There is one row set, unless the rows' types do not fit in one table.
        """
        bundle, rules = items.bundle, self._plan.rules
        if outcomes and (path := rules.changed(bundle.take(slice(len(outcomes))), items.ledger)):
            raise changed_in_mid_run(path)

        def fail(place: int, error: str | Exception) -> None:
            text = error if isinstance(error, str) else describe(error)
            failures.append(FailedItem(int(bundle.indexes[place]), items.keys[place], text))

        def row_set(places: list[int]) -> RowSet:
            by_row = np.repeat(places, [len(outcomes[place]) for place in places])
            columns = {"index": pa.array(bundle.indexes[by_row]), **self._from_input(items, places, by_row)}
            columns |= arrow.to_columns([row for place in places for row in outcomes[place]], self._shapes)
            table, ledger, files = pa.table(columns), items.ledger[:, places], []
            if self._plan.version > 1 and not isinstance(rules, PathRules):  # a path's stamp covers its file
                files = item_files.find(ledger[STAMP].tolist(), [items.values[place] for place in places])
            return RowSet(ledger, arrow.conform(table, arrow.as_read_back(table.schema)), self._is_merged, files)

        done = []
        for place, outcome in enumerate(outcomes):
            if type(outcome) is str:
                fail(place, outcome)
            else:
                done.append(place)
        return those_that_fit(done, row_set, fail) if done else iter(())

    def _from_input(self, items: _Opened, places: list[int], by_row: Any) -> dict[str, Any]:
        """The key and the kept columns for the items at `places`. `by_row` has the place of each row's item."""
        rules, typed = self._plan.rules, items.bundle.columns
        if typed is not None and rules.key in typed.column_names and not pa.types.is_nested(typed[rules.key].type):
            keys = typed[rules.key].take(by_row)
            keys = keys.cast(keys.type.value_type) if pa.types.is_dictionary(keys.type) else keys
        else:
            keys = arrow.key_column([items.keys[place] for place in places]).take(np.searchsorted(places, by_row))
        if typed is not None:
            return {"key": keys} | {name: typed[name].take(by_row) for name in rules.keep}
        kept = [items.kept[place] for place in by_row] if rules.keep else []
        return {"key": keys} | arrow.to_columns(kept, arrow.Shapes())


def explain_loss(error: BaseException) -> str:
    """Describes the error with which a block failed. A worker that `_call_within` ended counts as a timeout."""
    if isinstance(error, gpupool.WorkerLost) and (found := re.search(r"^Timeout \((.+)\)!$", str(error), re.MULTILINE)):
        return f"TaskTimeout: pre- or post-processing ran past its timeout of {found[1]}"
    return describe(error)


def _function(plan: Plan, role: str) -> Callable[..., Any] | None:
    """The job's `preprocess`, `collate` or `postprocess` function, imported, and bound by the job's timeout."""
    function, timeout = getattr(plan, role), plan.pool_options.get("timeout")
    try:
        found = resolve_name(function) if isinstance(function, str) else function
    except AttributeError as error:
        raise JobError(f"could not find the {role} function {function}: {error}") from error
    return found if found is None or timeout is None else partial(_call_within, timeout, found)


def _call_within(timeout: float, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function, and ends this worker at the timeout, as nothing else stops a function that is stuck in C.

    The pool's own timeout cannot serve: it would apply to the whole block, with its wait for the model.
    """
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _for_one(preprocess: Callable[[Any], Any] | None) -> Callable[[list[Any]], Any]:
    """`preprocess` as a function of a group that has one item."""
    return itemgetter(0) if preprocess is None else lambda items: preprocess(items[0])
